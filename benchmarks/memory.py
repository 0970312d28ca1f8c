"""`qlora-kit plan` against the peak that training then reaches, on CPU: `python benchmarks/memory.py`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import measure
from shapes import SHAPES, write_for_text

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 512, 1024])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    print(f"{'':40}tokens  planned GiB  measured GiB  error")
    for name in args.models:
        for length in args.lengths:
            with tempfile.TemporaryDirectory() as folder:
                model = measure(write_for_text, name, Path(folder, "model")).result if name in SHAPES else name
                text, path = Path(folder, "text.txt"), Path(folder, "config.yaml")
                text.write_text(" ".join(map(str, range(2 * length))))
                data, train = (
                    {"train": str(text), "max_length": length},
                    {"batch_size": 1, "max_steps": 2, "samples": 0},
                )
                path.write_text(
                    json.dumps({"model": model, "output_dir": f"{folder}/run", "data": data, "train": train})
                )
                command = [sys.executable, "-m", "qlora_kit"]
                planned = json.loads(subprocess.check_output([*command, "plan", path, "--json", *args.overrides]))
                training = subprocess.Popen(
                    [*command, "train", path, *args.overrides], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )
                _, status, usage = os.wait4(training.pid, 0)
            if status:
                raise SystemExit(f"Training {model} failed.")
            plan, peak = planned["peak_bytes"] / 2**30, usage.ru_maxrss / 2**20
            print(f"{name:40}{length:6}{plan:13.2f}{peak:14.2f}{plan / peak - 1:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
