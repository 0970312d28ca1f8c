"""The QLoRA paper's claims, at a size that runs on a CPU: `python benchmarks/quality.py formats|bits|tuning DATA`."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qlora_kit
from qlora_kit.backend import backend_of
from qlora_kit.config import Quantization
from qlora_kit.evaluation.results import Measure
from qlora_kit.hub import find_repo
from qlora_kit.models import LoadedModel, ModelSource
from qlora_kit.weights.base import Base
from qlora_kit.weights.quantized import stored_size

from race import Race, settings
from training import banking77, find

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


def quantized(kind: str, double_quant: bool) -> LoadedModel:
    found = ModelSource.find(BASE, backend_of("cpu"))
    found.base = Base(
        find_repo(BASE), Quantization(type=kind, double_quant=double_quant, compute_dtype="float32"), found.base.backend
    )
    return found.load()


def int4(folder: Path) -> LoadedModel:
    """Evenly spaced levels from -7 to 7, on the same blocks of 64 with the same absmax."""
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            blocks = parameter.data.view(-1, 64)
            step = blocks.abs().amax(1, keepdim=True) / 7
            blocks.copy_((blocks / step).round() * step)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)
    return qlora_kit.load(folder, dtype="float32")


def formats(data: Path, folder: Path, args: argparse.Namespace) -> None:
    models = {"BF16": quantized("none", False), "INT4": int4(folder), "FP4": quantized("fp4", False)}
    models |= {"NF4": quantized("nf4", False), "NF4 + DQ": quantized("nf4", True)}
    for name, model in models.items():
        text = qlora_kit.compare(models["BF16"], model, find(data, "wikitext2_test.txt"), limit=args.windows)
        tasks = qlora_kit.eval(model, [find(data, "arc_easy.jsonl"), find(data, "piqa.jsonl")], limit=args.questions)
        scores = "  ".join(f"{task} {r['acc']:.3f} ± {r['acc_stderr']:.3f}" for task, r in tasks.results.items())
        print(f"{name:10}perplexity {text.perplexity[1]:6.2f}  KL {text.kl:.4f}  {scores}", flush=True)


def bits(data: Path, folder: Path, args: argparse.Namespace) -> None:
    for double_quant in (False, True):
        model = quantized("nf4", double_quant)
        weights = sum(module.weight.numel() for module in model.base.linears.values())
        print(f"double quantization {double_quant}: constants take {8 * stored_size(model.model)[0] / weights - 4:.4f}")


def tuning(data: Path, folder: Path, args: argparse.Namespace) -> None:
    train, test = (banking77(data, split, folder) | {"system": "Intent?"} for split in ("train", "test"))
    race = Race("Banking77", folder, settings(INSTRUCT, train, 16, args.steps, 16, learning_rate=1e-3))
    first = None
    for name in ("kit", "kit:quantization.type=none", "trl:flat"):
        race.run(name)
        adapter = shutil.copytree(folder / name / "adapter", folder / "scored" / name)
        config = json.loads((adapter / "adapter_config.json").read_text())
        (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": INSTRUCT}))
        options = {"quantization": "none" if "none" in name else "nf4", "system": test["system"], "with_base": False}
        (result,) = qlora_kit.eval(adapter, test["train"], limit=args.questions, **options).tuned.values()
        accuracy: Measure = result.measures["acc"]
        first = first or accuracy
        gap = accuracy - first
        print(
            f"    accuracy {accuracy.mean:.3f} ± {accuracy.stderr:.3f}; difference {gap.mean:+.3f} ± {gap.stderr:.3f}",
            flush=True,
        )


def main() -> None:
    claims = {claim.__name__: claim for claim in (formats, bits, tuning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claim", choices=claims)
    parser.add_argument("data", type=Path, nargs="?", default=Path())
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--steps", type=int, default=48)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        claims[args.claim](args.data, Path(folder), args)


if __name__ == "__main__":
    main()
