"""What products in 8 bits cost in held-out loss: `python benchmarks/products.py DATA`. Validation is always exact."""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

import qlora_kit

from training import banking77, find

# Examples a step, steps, and rows that are held out.
TASKS = {"gsm8k": (4, 20, 40), "banking77": (16, 30, 256)}


def held_out_loss(data: Path, model: str, task: str, seed: int, products: str) -> float:
    batch, steps, held_out = TASKS[task]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if task == "gsm8k":
            source, system = find(data, "gsm8k_train.jsonl"), None
        else:
            source, system = Path(banking77(data, "train", folder)["train"]), "Intent?"
        rows = source.read_text("utf-8").splitlines(keepends=True)
        (folder / "test.jsonl").write_text("".join(rows[:held_out]), "utf-8")
        (folder / "train.jsonl").write_text("".join(rows[held_out:]), "utf-8")
        config = {
            "model": model,
            "output_dir": f"{folder}/run",
            "quantization": {"products": products},
            "data": {"train": f"{folder}/train.jsonl", "eval": f"{folder}/test.jsonl", "system": system},
            "train": {"batch_size": batch, "max_steps": steps, "eval_every": steps, "learning_rate": 5e-4},
        }
        return qlora_kit.train(config, f"train.seed={seed}", "train.samples=0").metrics[-1]["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for task in args.tasks:
        losses: dict[str, list[float]] = {"exact": [], "int8": []}
        for seed in range(args.seeds):
            for products, own in losses.items():
                own.append(held_out_loss(args.data, args.model, task, seed, products))
                print(f"{task}, seed {seed}, {products}: {own[-1]:.4f}", flush=True)
        exact, int8 = map(mean, losses.values())
        print(f"{task}: exact {exact:.4f}, int8 {int8:.4f}, {int8 / exact - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
