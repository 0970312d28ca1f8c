"""The model card, which the hub shows as a model's page."""

import json
import re
from pathlib import Path

from qlora_kit.adapters.attaching import read_config, read_shapes, vocabulary_of
from qlora_kit.console import counted
from qlora_kit.hub import Repo
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.base import Base
from qlora_kit.weights.calibrated import CALIBRATED

ASKING = """\
tokenizer = AutoTokenizer.from_pretrained(name)
messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
settings = GenerationConfig.from_pretrained(name, max_new_tokens=200, do_sample=False, repetition_penalty=1.0)
output = model.generate(**inputs.to(model.device), generation_config=settings)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
NAME = 'name = "."  # this folder, or its id on the hub'


def model_card(folder: Path, base: Base, provenance: Provenance) -> str:
    """For the weights in that folder."""
    is_adapter, settings = (folder / "adapter_config.json").exists(), provenance.quantization
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["qlora", "qlora-kit"],
    }
    if provenance.revision:
        header["base_model"] = provenance.base
    weights = "as stored"
    if settings.type in ("nf4", "fp4"):
        weights = (
            f"in {settings.type.upper()} (block {settings.block_size}, double quantization {settings.double_quant})"
        )
    if provenance.codes:
        weights += ", rounded to suit the training data"
    trained = f"Trained with qlora-kit for {counted(provenance.step, 'step')}," if provenance.step else "Trained"
    paragraphs = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {provenance.base}, fine-tuned",
        f"{trained} with LoRA on the base's weights {weights}, computing in {settings.compute_dtype}. "
        "The base model's licence applies.",
    ]
    if is_adapter:
        usage = "This is a PEFT adapter. It goes with the base as that was loaded in training:"
        paragraphs += [usage, _fenced(_adapter_code(Repo(str(folder.resolve())), base, provenance), "python")]
    else:
        paragraphs += ["The adapter is merged in.", _fenced(_merged_code(base), "python")]
    if provenance.system:
        paragraphs += ["The system prompt of training is its template's default:", _fenced(provenance.system, "text")]
    return "\n\n".join(paragraphs) + "\n"


def _fenced(text: str, language: str) -> str:
    """Only a longer run of backticks than any inside can end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _merged_code(base: Base) -> str:
    auto = base.auto_class.__name__
    loading = f'model = {auto}.from_pretrained(name, device_map="auto")'
    return f"from transformers import {auto}, AutoTokenizer, GenerationConfig\n\n{NAME}\n{loading}\n\n{ASKING}"


def _adapter_code(adapter: Repo, base: Base, provenance: Provenance) -> str:
    settings, auto = provenance.quantization, base.auto_class.__name__
    origin = f"base = {json.dumps(provenance.base)}" + ("" if provenance.revision else "  # the base model's folder")
    is_4bit, is_compressed = settings.type in ("nf4", "fp4"), bool(base.format.companions)
    if provenance.codes and not base.stacks:
        return _calibrated_code(adapter, base, provenance)
    if provenance.codes or (is_4bit and (is_compressed or settings.block_size != 64)):
        loading = 'model = qlora_kit.load(name, base=base)\nprint(qlora_kit.chat(model, "Hello!"))'
        return (
            f"import qlora_kit  # transformers can't quantize the base as training did\n\n{NAME}\n{origin}\n{loading}"
        )

    dtype, imports = f"torch.{settings.compute_dtype}", [auto, "AutoTokenizer", "GenerationConfig"]
    lines, options = [NAME, origin], [f"dtype={dtype}", 'device_map="auto"']
    if provenance.revision:
        options.append(f'revision="{provenance.revision}"')
    if base.repo.trust_remote_code:
        options.append("trust_remote_code=True")
    if is_4bit:
        imports.append("BitsAndBytesConfig")
        lines.append(
            f'quantization = BitsAndBytesConfig(\n    load_in_4bit=True,\n    bnb_4bit_quant_type="{settings.type}",\n'
            f"    bnb_4bit_use_double_quant={settings.double_quant},\n    bnb_4bit_compute_dtype={dtype},\n)"
        )
    elif base.format.has_dequantize_mode:  # or activations would be rounded, as they never are in training
        imports.append("CompressedTensorsConfig")
        lines.append("quantization = CompressedTensorsConfig(dequantize=True)")
    if len(lines) > 2:
        options.append("quantization_config=quantization")
    lines.append(
        "\n    ".join([f"model = {auto}.from_pretrained(", "base,", *(f"{option}," for option in options)]) + "\n)"
    )
    return _with_adapter(adapter, base, imports, lines)


def _calibrated_code(adapter: Repo, base: Base, provenance: Provenance) -> str:
    auto, dtype = base.auto_class.__name__, provenance.quantization.compute_dtype
    folder = Path(adapter.name)
    up = "" if (folder / CALIBRATED).exists() else "../../" if folder.parent.name == "checkpoints" else "../"
    loading = f'model = {auto}.from_pretrained(f"{{name}}/{up}{CALIBRATED}", dtype=torch.{dtype}, device_map="auto")'
    lines = ['name = "."  # this folder. From the hub, download it first.', loading]
    return _with_adapter(adapter, base, [auto, "AutoTokenizer", "GenerationConfig"], lines)


def _with_adapter(adapter: Repo, base: Base, imports: list[str], lines: list[str]) -> str:
    """`lines` load the base."""
    vocabulary = vocabulary_of(base, read_config(adapter), read_shapes(adapter))
    if vocabulary != base.text_config.vocab_size:
        lines.append(f"model.resize_token_embeddings({vocabulary})")
    lines.append("model = PeftModel.from_pretrained(model, name)")
    head = f"import torch\nfrom peft import PeftModel\nfrom transformers import {', '.join(sorted(imports))}"
    return "\n\n".join([head, "\n".join(lines), ASKING])
