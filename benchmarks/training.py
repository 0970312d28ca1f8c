"""The kit against TRL's SFTTrainer on real data: `python benchmarks/training.py DATA`.

DATA is a folder that holds, at any depth, the public files named in docs/performance.md.
"""

import argparse
import csv
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from race import Race, settings
from shapes import SHAPES, write_for_text

WORKLOADS = ("gsm8k", "banking77", "glaive", "text", "instructions")


def find(data: Path, name: str) -> Path:
    path = next(data.resolve().rglob(name), None)
    if path is None:
        raise SystemExit(f"There is no {name} under {data}.")
    return path


def banking77(data: Path, split: str, folder: Path, with_labels: bool = True) -> dict[str, Any]:
    """The file is sorted by label, so a shuffled copy stands in for it."""
    with find(data, f"banking77_{split}.csv").open(encoding="utf-8", newline="") as file:
        rows = [{"prompt": row["text"], "completion": row["category"]} for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    path = folder / f"banking77_{split}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    labels = ": " + ", ".join(sorted({row["completion"] for row in rows})) if with_labels else ""
    return {"train": str(path), "system": f"Answer with the intent of the bank customer's message{labels}."}


def workload(name: str, data: Path, folder: Path) -> dict[str, Any]:
    if name == "banking77":
        return banking77(data, "train", folder)
    if name == "instructions":
        return {"train": str(find(data, "polite_preferences.json")), "ignore": ["chosen", "rejected"]}
    if name == "text":
        return {"train": str(find(data, "wikitext2_test.txt")), "max_length": 2048}
    return {"train": str(find(data, "gsm8k_train.jsonl" if name == "gsm8k" else "glaive_toolcall_en_demo.json"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument(
        "--contenders", nargs="+", default=["kit", "trl:micro1", "trl:defaults"], help="see contender.py"
    )
    parser.add_argument("--lean", action="store_true", help="add TRL's leanest setting, and the kit held to its peak")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a shape in shapes.py")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1, help="of all the contenders in turn")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch", type=int, help="examples a step; default: 8, and 2 windows of text")
    args = parser.parse_args()
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            batch = args.batch or (2 if name == "text" else 8)
            model = write_for_text(args.model, Path(folder, "model")) if args.model in SHAPES else args.model
            config = settings(model, workload(name, args.data, Path(folder)), batch, args.steps, args.rank)
            race = Race(f"{name}, {args.model}, rank {args.rank}, {args.steps} steps of {batch}", Path(folder), config)
            rounds = [[race.run(contender) for contender in args.contenders] for _ in range(args.rounds)]
            if args.rounds > 1:
                race.show_medians(rounds)
            if args.lean and (leanest := race.run("trl:leanest")):
                race.run(f"kit:train.memory_limit={leanest['peak_bytes']}")


if __name__ == "__main__":
    main()
