"""Reading, rendering and tokenizing conversations, beside TRL: `python benchmarks/preparation.py DATA`."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from measure import measure
from training import find

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def kit(path: str) -> float:
    import qlora_kit.training.inspection

    start = time.monotonic()
    qlora_kit.inspect({"model": MODEL, "data": {"train": path}})
    return time.monotonic() - start


def trl(path: str, processes: int | None) -> float:
    from datasets import disable_progress_bars, load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder, assistant_only_loss=True, dataset_num_proc=processes, use_cpu=True, report_to="none"
        )
        start = time.monotonic()
        dataset = load_dataset("json", data_files=path, split="train", cache_dir=folder)
        SFTTrainer(model, args=settings, train_dataset=dataset, processing_class=tokenizer)
        return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    problems = [json.loads(line) for line in find(args.data, "gsm8k_train.jsonl").read_text("utf-8").splitlines()]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/rows.jsonl", "w") as file:
        os.environ["HF_ASSETS_CACHE"] = folder
        for number in range(args.rows):  # numbered, so that no message repeats
            texts = zip(("user", "assistant"), problems[number % len(problems)].values(), strict=True)
            print(
                json.dumps({"messages": [{"role": role, "content": f"{number}. {text}"} for role, text in texts]}),
                file=file,
            )
        file.flush()
        runs = {"kit": (kit,), "kit, cached": (kit,)} | (
            {} if args.no_peer else {"TRL, all cores": (trl, os.cpu_count())}
        )
        for name, (function, *options) in runs.items():
            done = measure(function, file.name, *options)
            print(f"{name:16}{args.rows:10,} rows{done.result:8.1f} s{done.peak_gib:7.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
