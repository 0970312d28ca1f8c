"""Each verb on a small input and on ten times that, by command and by function: `python benchmarks/verbs.py DATA`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import qlora_kit

from training import find

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Write a long story about a lighthouse."


def cases(data: Path, folder: Path, scale: int) -> dict[str, tuple[list[object], Callable[[], object]]]:
    """The command's words and the same call in Python. Each has files of its own, so neither finds the other's work."""
    talks, text = json.loads(find(data, "dummy_conversation.json").read_bytes()), folder / "text.txt"
    text.write_text(find(data, "wikitext2_test.txt").read_text("utf-8")[: 3000 * scale], "utf-8")
    cli, api = folder / "cli.yaml", folder / "api.yaml"
    for config in (cli, api):
        rows = config.with_suffix(".json")
        rows.write_text(json.dumps([talk | {"id": str(config)} for talk in talks * 4 * scale]))
        train = {"batch_size": 4, "max_steps": 2 * scale, "samples": 0}
        values = {"model": MODEL, "output_dir": str(folder / config.stem), "data": {"train": str(rows)}, "train": train}
        config.write_text(json.dumps(values))
    orders = folder / "orders.jsonl"
    orders.write_text("".join(json.dumps({"prompt": f"Count to {n + 20}."}) + "\n" for n in range(16 * scale)))
    run, piqa, few = folder / "cli", find(data, "piqa.jsonl"), 16 * scale
    return {
        "inspect": ([cli], partial(qlora_kit.inspect, api)),
        "plan": ([cli], partial(qlora_kit.plan, api)),
        "train": ([cli], partial(qlora_kit.train, api)),
        "train, finished": ([cli], partial(qlora_kit.train, api)),
        "eval": ([run, "--tasks", piqa, "--limit", few], partial(qlora_kit.eval, run, [piqa], limit=few)),
        "predict": (
            [run, "--data", orders, "--out", folder / "one.csv", "--max-new-tokens", 16],
            partial(qlora_kit.predict, run, orders, folder / "other.csv", max_new_tokens=16),
        ),
        "compare": ([MODEL, run, "--data", text], partial(qlora_kit.compare, MODEL, run, text)),
        "chat": (
            [MODEL, "--prompt", STORY, "--max-new-tokens", few],
            partial(qlora_kit.chat, MODEL, STORY, max_new_tokens=few),
        ),
        "export": ([run, folder / "one"], partial(qlora_kit.export, run, folder / "other")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    qlora_kit.load(MODEL)  # the functions are timed with the libraries already imported
    print("verb            size  command s  function s")
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            for verb, (words, function) in cases(data, Path(folder), scale).items():
                start = time.monotonic()
                command = [sys.executable, "-m", "qlora_kit", verb.partition(",")[0], *map(str, words)]
                subprocess.run(command, check=True, capture_output=True)
                middle = time.monotonic()
                str(function())
                print(f"{verb:16}{scale:3}x{middle - start:11.1f}{time.monotonic() - middle:12.1f}", flush=True)


if __name__ == "__main__":
    main()
