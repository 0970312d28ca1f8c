"""Stores runs as a released commit makes them: `python tests/runs/make_released.py COMMIT FORMAT`.

Run it once for each released format. test_released.py then holds every later release to them.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
MADE_IN = Path("/tmp/qlora-kit-released")  # runs record absolute paths, so the test must know which to replace
SMALL = {"hidden_size": 32, "intermediate_size": 64}
# A family, changes to its shape, and overrides of the config.
RUNS = {
    "chat": ("llama", SMALL, ["lora.dropout=0.1", "data.system=red", "data.added_tokens=[<new>]"]),
    "experts": ("moe", SMALL | {"moe_intermediate_size": 32}, ["train.optimizer=paged_adamw_8bit"]),
    "text": ("hybrid", SMALL | {"max_position_embeddings": 4096}, ["data.train=book.txt", "train.batch_size=1"]),
}


def make_runs():
    """With the released package and its own test helpers on the path. Each run is made whole, and stopped half way."""
    import qlora_kit

    import tiny

    from test_runs import interrupted  # isort: skip

    tiny.write_jsonl(Path("pairs.jsonl"), tiny.pairs(24))
    Path("book.txt").write_text("\n".join(tiny.sentences(1200)))
    expected = {}
    for name, (family, shape, overrides) in RUNS.items():
        config = {
            "model": tiny.make_model(MADE_IN / f"{name}-model", family, **shape),
            "quantization": {"compute_dtype": "float32"},
            "lora": {"r": 2},
            "data": {"train": "pairs.jsonl"},
            "train": {"batch_size": 4, "max_steps": 4, "learning_rate": 5e-3, "samples": 0},
        }
        run = qlora_kit.train(config, *overrides, f"output_dir={name}")
        interrupted(config, 2, *overrides, f"output_dir={name}-stopped")
        loss = qlora_kit.eval(run, "pairs.jsonl", limit=8, dtype="float32").results["pairs"]["loss"]
        expected[name] = {"config": config, "overrides": overrides, "loss": loss}
    for picture in Path().glob("*/loss.png"):
        picture.unlink()
    Path("expected.json").write_text(json.dumps(expected))


def main(commit, format):
    MADE_IN.mkdir()
    try:
        with tempfile.TemporaryDirectory() as source:
            subprocess.run(
                ["tar", "-xC", source], input=subprocess.check_output(["git", "archive", commit]), check=True
            )
            environment = os.environ | {"PYTHONPATH": f"{source}:{source}/tests", "CUDA_VISIBLE_DEVICES": ""}
            subprocess.run([sys.executable, Path(__file__).resolve()], cwd=MADE_IN, env=environment, check=True)
        with tarfile.open(HERE / f"format-{format}.tar.xz", "w:xz") as archive:
            archive.add(MADE_IN, ".")
    finally:
        shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else make_runs()
