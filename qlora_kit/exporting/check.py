"""Reading an export back, and measuring how far it is from the trained model."""

from contextlib import redirect_stderr
from copy import deepcopy
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, GgufConfig, LlamaConfig

from qlora_kit.backend import backend_of, release_memory
from qlora_kit.data.conversation import Conversation
from qlora_kit.data.corpus import Corpus
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.errors import UserError
from qlora_kit.evaluation.comparison import compare_examples
from qlora_kit.exporting.merge import Merged
from qlora_kit.kernels.head import divergence
from qlora_kit.models import ModelSource
from qlora_kit.packing import Example
from qlora_kit.ranks import own_backend

SCORED = 24  # tokens at the end of each of these
ROWS = [
    ("What is the boiling point of water?", "At sea level, water boils at 100 degrees Celsius."),
    ("Name three things to pack for a hike.", "Take a map, enough water, and a warm jacket."),
    ("How do I reverse a list in Python?", "Call `items.reverse()`, or make a copy with `items[::-1]`."),
]


def can_read_back(model: ModelSource, format: str, is_low_bit: bool) -> bool:
    """If it fits in memory, and there is a reader for it."""
    if is_low_bit:
        return Budget(own_backend()).can_load(sum(model.base.planned_bytes()) + model.base.weight_count)
    if format == "gguf" and model.base.skeleton.config.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        return False
    size = 2 if format == "merged" and model.base.to_4bit else 4  # of a weight, in the larger of the two models
    return Budget(model.base.backend).can_load(size * model.base.weight_count)


def _built_in_rows(model: ModelSource) -> list[list[int]]:
    prompts = (model.chat.prompt(Conversation([{"role": "user", "content": text}], [False])) for text, _ in ROWS)
    rows = [prompt + model.chat.encoder.after(None, answer) for prompt, (_, answer) in zip(prompts, ROWS, strict=True)]
    return [ids[-model.base.context :] for ids in rows]


def divergence_as_stored(model: ModelSource, path: Path, held_out: Corpus | None) -> float:
    """What `compare` gives. Our own reader keeps the export compressed, so both models fit where training did."""
    if held_out:
        examples = held_out.examples(range(len(held_out)))
    else:
        rows = [np.array(ids, np.int32) for ids in _built_in_rows(model)]
        examples = [Example(ids, np.arange(len(ids)) >= max(1, len(ids) - SCORED)) for ids in rows]
    exported = ModelSource.find(path, own_backend(), trust_remote_code=model.base.repo.trust_remote_code)
    sums = compare_examples(model.on(own_backend(), "auto").load(), exported.load(), examples)
    return float(sums[:, 0].sum() / sum(len(example.targets) for example in examples))


def divergence_of_export(model: ModelSource, path: Path, format: str, merged: Merged) -> float:
    """KL(trained || export) for each token, with both in float32 and only one in memory at a time."""
    rows = [torch.tensor([ids]) for ids in _built_in_rows(model)]
    trained = _predictions(model.on(backend_of("cpu"), "float32").load().model, rows)
    release_memory()
    options = {
        "dtype": "auto" if format == "merged" else torch.float32,
        "trust_remote_code": model.base.repo.trust_remote_code,
        "use_kernels": False,
        "output_loading_info": True,
    }
    if format == "gguf":
        config = deepcopy(model.base.skeleton.config)
        if config.model_type == "mistral":  # to GGUF it is a Llama
            config = LlamaConfig(**{key: value for key, value in config.to_dict().items() if key != "model_type"})
        config.vocab_size, config.tie_word_embeddings = merged.vocabulary, model.base.is_tied and not merged.is_untied
        options |= {"gguf_file": path.name, "config": config, "quantization_config": GgufConfig(dequantize=True)}
        path = path.parent
    elif format == "fp8":
        options["quantization_config"] = CompressedTensorsConfig(dequantize=True)
    with redirect_stderr(StringIO()):  # the GGUF and FP8 readers draw bars that no setting turns off
        exported, report = (AutoModelForCausalLM if format == "gguf" else model.base.auto_class).from_pretrained(
            path, **options
        )
    if report["missing_keys"]:
        raise UserError(f"The export lacks {min(report['missing_keys'])}, so it was not kept.")
    for module in list(exported.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, _Widened(), unsafe=True)
    return divergence(trained, _predictions(exported, rows)).mean().item()


class _Widened(nn.Module):
    """A weight in float32 for as long as it is used, so that a 16-bit export is never copied whole."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@torch.no_grad()
def _predictions(model: nn.Module, rows: list[Tensor]) -> Tensor:
    return torch.cat(
        [model(input_ids=ids, use_cache=False).logits[0, -SCORED:].float().log_softmax(-1) for ids in rows]
    )
