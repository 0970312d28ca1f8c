"""What calibrated rounding gains: `python benchmarks/rounding.py base|files|int4 DATA`.

`base` is about the weights that a run trains on. `files` needs llama.cpp's programs, and `int4` llm-compressor.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, hf_hub_download
from peft import LoraConfig, get_peft_model, replace_lora_weights_loftq
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import qlora_kit
from qlora_kit.weights import calibrated

from training import banking77, find

RANK = 16
BATCH = {"gsm8k": 4, "banking77": 16}
HELD_OUT = {"gsm8k": 24, "banking77": 200}


class Job:
    """One seed's split of the data, and its runs."""

    def __init__(self, args: argparse.Namespace, workload: str, seed: int, folder: Path):
        self.model, self.folder, self.system = args.model, folder / f"{workload}-{seed}", None
        self.folder.mkdir()
        source = find(args.data, "gsm8k_train.jsonl")
        if workload == "banking77":
            source, self.system = Path(banking77(args.data, "train", folder)["train"]), "Intent?"
        lines = source.read_text().splitlines(keepends=True)
        random.Random(seed).shuffle(lines)
        self.train, self.held_out = self.folder / "train.jsonl", self.folder / "held_out.jsonl"
        self.train.write_text("".join(lines[:2000]))
        self.held_out.write_text("".join(lines[-HELD_OUT[workload] :]))
        train = {"batch_size": BATCH[workload], "max_steps": args.steps, "learning_rate": 1e-3, "seed": seed}
        self.config = {
            "model": args.model,
            "lora": {"r": RANK, "alpha": RANK},  # PEFT's LoftQ assumes a scale of one
            "data": {"train": str(self.train), "system": self.system},
            "train": train | {"samples": 0},
        }

    def run(self, name: str, *overrides: str) -> Path:
        return qlora_kit.train(self.config, f"output_dir={self.folder / name}", *overrides).path

    def loss(self, run: Path) -> float:
        return qlora_kit.eval(run, [self.held_out], with_base=False).results["held_out"]["loss"]

    def texts(self, rows: Path) -> list[str]:
        """Whole conversations, as training writes them."""
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        inspection = qlora_kit.inspect(self.config, f"data.train={rows}")
        return [tokenizer.decode(example["input_ids"]) for example in inspection.examples()]


def loftq(model: str, folder: Path) -> Path:
    """An adapter that starts as the low-rank part of what NF4 loses."""
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    stock = AutoModelForCausalLM.from_pretrained(model, quantization_config=nf4, dtype=torch.float32, device_map="cpu")
    adapted = get_peft_model(stock, LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    replace_lora_weights_loftq(adapted, hf_hub_download(model, "model.safetensors"))
    adapted.save_pretrained(folder)
    return folder


def base(args: argparse.Namespace, folder: Path) -> None:
    start, exact = loftq(args.model, folder / "loftq"), qlora_kit.load(args.model)
    text = folder / "wikitext.txt"
    text.write_text(find(args.data, "wikitext2_test.txt").read_text()[:8000])
    fixed = {
        "plain": qlora_kit.load(args.model, quantization="nf4"),
        "LoftQ": qlora_kit.load(start, quantization="nf4"),
    }
    on_text = {name: qlora_kit.compare(exact, model, text).kl for name, model in fixed.items()}
    for seed, workload in product(args.seeds, args.workloads):
        job = Job(args, workload, seed, folder)
        ours = job.run("calibrated", "quantization.rounding=calibrated")
        bases = fixed | {"calibrated": qlora_kit.load(ours / calibrated.CALIBRATED)}
        on_text["calibrated"] = qlora_kit.compare(exact, bases["calibrated"], text).kl
        print(f"{workload}, seed {seed}")
        for name, model in bases.items():
            kl = qlora_kit.compare(exact, model, job.held_out, system=job.system).kl
            print(f"  {name:12}KL {kl:.4f}  on WikiText {on_text[name]:.4f}", flush=True)
        if args.steps > 1:
            runs = {"16 bits": job.run("16", "quantization.type=none"), "plain": job.run("plain")}
            runs |= {"LoftQ": job.run("loftq", f"lora.init_from={start}"), "calibrated": ours}
            losses = {name: job.loss(run) for name, run in runs.items()}
            for name, loss in losses.items():
                closed = (losses["plain"] - loss) / (losses["plain"] - losses["16 bits"])
                print(f"  {name:12}tuned loss {loss:.4f}  gap closed {closed:.0%}", flush=True)


def llama(program: str, *words: Any) -> str:
    done = subprocess.run([program, *map(str, words)], check=True, capture_output=True, errors="replace")
    return done.stdout + done.stderr


def files(args: argparse.Namespace, folder: Path) -> None:
    job = Job(args, "gsm8k", 0, folder)
    run, logits, matrix = job.run("run"), folder / "logits", folder / "matrix.gguf"
    full = qlora_kit.export(run, folder / "full.gguf", "gguf", gguf_type="BF16", check=False).path
    for name, rows in (("train.txt", job.train), ("held_out.txt", job.held_out)):
        (folder / name).write_text("".join(job.texts(rows)))
    reading = ["-c", 512, "-b", 512, "-t", os.cpu_count()]
    learning = ["-f", folder / "train.txt", "--chunks", 8, "--parse-special", "--process-output", "--no-ppl"]
    llama("llama-imatrix", "-m", full, "-o", matrix, *learning, *reading)
    scoring = ["-f", folder / "held_out.txt", "--chunks", 8, "--kl-divergence-base", logits, *reading]
    llama("llama-perplexity", "-m", full, *scoring)
    for kind in args.types:
        paths = {name: folder / f"{kind}-{name}.gguf" for name in ("plain", "imatrix", "kit")}
        llama("llama-quantize", full, paths["plain"], kind)
        llama("llama-quantize", "--imatrix", matrix, full, paths["imatrix"], kind)
        start = time.monotonic()
        qlora_kit.export(run, paths["kit"], "gguf", gguf_type=kind, check=False)
        print(f"{kind}: the export took {time.monotonic() - start:.0f} s")
        for name, path in paths.items():
            (kl,) = re.findall(
                r"Mean +KLD: +([\d.]+)", llama("llama-perplexity", "-m", path, "--kl-divergence", *scoring)
            )
            print(f"  {name:10}KL {float(kl):.4f}  {path.stat().st_size / 2**20:.1f} MiB", flush=True)


GPTQ = """
import json, sys
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

merged, rows, size, out = sys.argv[1:]
weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": int(size)}
recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
model, tokenizer = AutoModelForCausalLM.from_pretrained(merged, dtype="float32"), AutoTokenizer.from_pretrained(merged)
data = Dataset.from_dict(dict(tokenizer(json.load(open(rows)), add_special_tokens=False)))
oneshot(model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=len(data), output_dir=out)
"""


def int4(args: argparse.Namespace, folder: Path) -> None:
    job = Job(args, "gsm8k", 0, folder)
    run, seconds = job.run("run"), {}
    for format in ("int4", "nvfp4"):
        start = time.monotonic()
        qlora_kit.export(run, folder / format, format, check=False)
        seconds[format] = time.monotonic() - start
    (group,) = json.loads((folder / "int4/config.json").read_text())["quantization_config"]["config_groups"].values()
    (folder / "rows.json").write_text(json.dumps(job.texts(job.train)[:48]))
    words = [qlora_kit.export(run, folder / "merged", check=False).path, folder / "rows.json"]
    words += [group["weights"]["group_size"], folder / "llm-compressor"]
    start = time.monotonic()
    subprocess.run([args.peer_python, "-c", GPTQ, *map(str, words)], check=True, cwd=folder, stdout=sys.stderr)
    seconds["llm-compressor"] = time.monotonic() - start
    for name, taken in seconds.items():
        print(f"{name:16}KL {qlora_kit.compare(run, folder / name, job.held_out).kl:.4f}  {taken:.0f} s", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (base, files, int4)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=BATCH, default=list(BATCH))
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K_M"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=24, help="with 1, `base` gives only the KL")
    parser.add_argument("--peer-python", default=sys.executable)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        constants.HF_ASSETS_CACHE = folder  # so that nothing is reused, or left behind
        parts[args.part](args, Path(folder))


if __name__ == "__main__":
    main()
