"""Reading an export back with transformers' own loader, and measuring how far it is from the trained model."""

from contextlib import redirect_stderr
from copy import deepcopy
from io import StringIO
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, GgufConfig, LlamaConfig

from qlora_kit.backend import release_memory
from qlora_kit.data.conversation import Conversation
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.errors import UserError
from qlora_kit.exporting.merge import Merged
from qlora_kit.kernels.head import divergence
from qlora_kit.models import ModelSource

ROWS = [
    ("What is the boiling point of water?", "At sea level, water boils at 100 degrees Celsius."),
    ("Name three things to pack for a hike.", "Take a map, enough water, and a warm jacket."),
    ("How do I reverse a list in Python?", "Call `items.reverse()`, or make a copy with `items[::-1]`."),
]


def can_read_back(model: ModelSource, format: str) -> bool:
    """If it fits in memory, and transformers has a reader for it."""
    if format == "gguf" and model.base.skeleton.config.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        return False
    size = 2 if format == "merged" and model.base.to_4bit else 4  # of a weight, in the larger of the two models
    return Budget(model.base.backend).can_load(size * model.base.weight_count)


def divergence_of_export(model: ModelSource, path: Path, format: str, merged: Merged) -> float:
    """KL(trained || export) for each token, with both in float32 and only one in memory at a time."""
    rows = []
    for question, answer in ROWS:
        prompt = model.chat.prompt(Conversation([{"role": "user", "content": question}], [False]))
        ids = (prompt + model.chat.encoder.after(None, answer))[-model.base.context :]
        rows.append(torch.tensor([ids]))
    trained = _predictions(model.on_cpu("float32").load().model, rows)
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
    return torch.cat([model(input_ids=ids, use_cache=False).logits[0, -24:].float().log_softmax(-1) for ids in rows])
