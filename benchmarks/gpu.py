"""The kit, TRL and Unsloth on real model shapes with random weights: `python benchmarks/gpu.py`. It needs no network.

Without arguments it runs the headline case, `full` on Qwen3-8B. Results go to benchmarks/results/ as they come.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from race import Race, settings
from shapes import SHAPES, WORDS

# Examples a step, and settings of the kit. The last three have only a memory target.
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "full": (8, {}),
    "chat": (16, {}),
    "shared": (16, {}),
    "pairs": (16, {}),
    "single": (1, {}),
    "lean": (2, {"memory_limit": "7GiB"}),
    "long": (1, {"memory_limit": "24GB"}),
    "paper": (1, {"memory_limit": "45GB"}),
}
TEXT_LENGTHS = {"full": 2048, "lean": 2048, "single": 2048, "long": 80_000, "paper": 512}


def write_data(path: Path, case: str, count: int, scale: float) -> dict[str, Any]:
    rng = random.Random(0)

    def words(length: float) -> str:
        return "".join(rng.choices(WORDS, k=max(1, round(length * scale))))

    def row() -> dict[str, str]:
        if case in TEXT_LENGTHS:
            return {"text": words(TEXT_LENGTHS[case] - 1)}  # and the end token
        if case == "shared":
            return {"prompt": words(rng.randint(10, 40)), "completion": words(rng.randint(3, 10))}
        if case == "pairs":
            return {
                "prompt": words(1000),
                "chosen": words(rng.randint(20, 120)),
                "rejected": words(rng.randint(20, 120)),
            }
        return {
            "prompt": words(min(800, rng.lognormvariate(4.3, 0.9))),
            "completion": words(min(1200, rng.lognormvariate(5.3, 0.8))),
        }

    path.write_text("".join(json.dumps(row()) + "\n" for _ in range(count)))
    return {"train": str(path), "system": words(500) if case == "shared" else None}


def has(python: str, package: str) -> bool:
    return not subprocess.run(
        [python, "-c", f"import importlib.util as u; exit(not u.find_spec({package!r}))"]
    ).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["Qwen3-8B"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["full"])
    parser.add_argument(
        "--contenders", nargs="+", help="default: the kit as a short and as a long run, and each peer at two settings"
    )
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter of the peers' environment")
    parser.add_argument("--steps", type=int, default=6, help="timed, after as many to warm up on the short cases")
    parser.add_argument("--timeout", type=float, default=200, help="seconds for each contender")
    args = parser.parse_args()
    peers = [name for name in ("unsloth", "trl") if has(args.peer_python, name)]
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(
                [sys.executable, Path(__file__).with_name("shapes.py"), model, f"{scratch}/model"], check=True
            )
            for case in args.cases:
                (batch, limits), warmup = CASES[case], 1 if case in TEXT_LENGTHS else args.steps
                steps = 2 if limits else warmup + args.steps
                data = write_data(Path(scratch, f"{case}.jsonl"), case, batch * steps, 0.05 if model == "tiny" else 1)
                config = settings(f"{scratch}/model", data, batch, steps, 16, optimizer="adamw", **limits)
                config["train"]["objective"] = "dpo" if case == "pairs" else "sft"
                race = Race(f"{case}, {model}", Path(scratch, case), config, args.timeout, warmup)
                tuned = "micro2" if case == "full" else "flat"
                others = [] if limits else [f"{peer}:{setting}" for peer in peers for setting in ("defaults", tuned)]
                for name in args.contenders or ["kit", "kit-compiled", *others]:
                    race.run(name, sys.executable if name.startswith("kit") else args.peer_python)


if __name__ == "__main__":
    main()
