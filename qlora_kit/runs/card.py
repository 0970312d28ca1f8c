"""The model card, which the hub shows as a model's page."""

import json
from pathlib import Path

from qlora_kit.config import Quantization


def model_card(
    base: str, settings: Quantization, step: int | None, system: str | None, library: str, usage: str
) -> str:
    header = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["qlora", "qlora-kit"]}
    if Path(base).is_absolute():
        base = Path(base).name  # a card gets published, and a path would leak
    else:
        header["base_model"] = base
    weights = "as stored"
    if settings.type in ("nf4", "fp4"):
        weights = (
            f"in {settings.type.upper()} (block {settings.block_size}, double quantization {settings.double_quant})"
        )
    trained = f"Trained with qlora-kit for {step:,} steps," if step else "Trained"
    paragraphs = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {base}, fine-tuned",
        f"{trained} with LoRA on the base's weights {weights}, computing in {settings.compute_dtype}. "
        "The base model's licence applies.",
    ]
    if system:
        paragraphs.append(f"It was trained with this system prompt:\n\n````text\n{system}\n````")
    return "\n\n".join([*paragraphs, usage]) + "\n"
