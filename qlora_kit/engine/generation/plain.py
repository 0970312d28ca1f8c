"""Plain batches through transformers' `generate`, for models whose state is not only keys and values."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from qlora_kit.engine.generation.answers import Answer, Rule
from qlora_kit.kernels.attention import without_cudnn
from qlora_kit.kernels.trial import check_close

MOST_PROMPTS = 32  # in a batch


def write(model: nn.Module, answers: Sequence[Answer], rule: Rule, together: int, longest_padded: float) -> None:
    """Prompts of like length go together. Past `longest_padded` tokens an answer would change its batch's RoPE."""
    short = sorted((a for a in answers if a.longest <= longest_padded), key=lambda answer: len(answer.so_far))
    batches = [short[start : start + together] for start in range(0, len(short), together)]
    for batch in batches + [[answer] for answer in answers if answer.longest > longest_padded]:
        _write_batch(model, batch, rule)


@without_cudnn()
def _write_batch(model: nn.Module, answers: Sequence[Answer], rule: Rule) -> None:
    stop = rule.stop_ids[0]

    def follow_the_rule(_: Tensor, logits: Tensor) -> Tensor:
        going = [index for index, answer in enumerate(answers) if not answer.is_done]
        rule.extend([answers[index] for index in going], logits[going])
        tokens = torch.tensor([[stop if answer.is_done else answer.ids[-1]] for answer in answers], device=ids.device)
        return torch.zeros_like(logits).scatter_(1, tokens, 1)

    width, most = max(len(answer.so_far) for answer in answers), max(answer.most_tokens for answer in answers)
    padded = [[-1] * (width - len(answer.so_far)) + answer.so_far for answer in answers]
    ids = torch.tensor(padded, device=model.get_input_embeddings().weight.device)
    plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    model.generate(
        input_ids=ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        generation_config=GenerationConfig(max_new_tokens=most, eos_token_id=stop, pad_token_id=stop, **plain),
        logits_processor=[follow_the_rule],
    )


def ignores_padding(model: nn.Module, dtype: torch.dtype) -> bool:
    """Whether a prompt gets the same logits alone as behind padding. Some recurrent layers take it in."""
    seen: list[Tensor] = []

    class Watching(Rule):
        def extend(self, answers: Sequence[Answer], logits: Tensor) -> None:
            seen.append(logits[0].clone())
            for answer in answers:
                answer.ids.append(20)

    with suppress(Exception):  # an unknown model may raise anything
        for prompts in ([[11, 12, 13]], [[11, 12, 13], list(range(11, 30))]):
            _write_batch(model, [Answer(prompt, 2) for prompt in prompts], Watching([0]))
        check_close(seen[2:], seen[:2], dtype)
        return True
    return False
