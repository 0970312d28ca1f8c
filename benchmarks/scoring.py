"""Our back end against the harness's own HFLM, for speed and agreement: `python benchmarks/scoring.py DATA`."""

import argparse
import json
import logging
import time
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import qlora_kit
from qlora_kit.evaluation.harness import PackedLM
from qlora_kit.process import working

from training import find

CHOICES = {
    "output_type": "multiple_choice",
    "doc_to_text": "query",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
}
TASKS = {
    "arc_easy.jsonl": CHOICES,
    "piqa.jsonl": CHOICES,
    "lambada_openai.jsonl": {
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": " {{continuation}}",
    },
    "zero_shot_mmlu_val.json": CHOICES
    | {"doc_to_text": "input", "doc_to_choice": list("ABCD"), "doc_to_target": "output"},
}


def run(backend: Any, path: Path, shots: int, limit: int) -> tuple[float, float, np.ndarray]:
    """Both get the same shots for every question: the file's last rows."""
    splits = {"dataset_kwargs": {"data_files": {"test": str(path)}}, "test_split": "test"}
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()[-5:]]
    task = {"task": "t", "dataset_path": "json", **splits, "fewshot_config": {"sampler": "first_n", "samples": rows}}
    loaded = TaskManager(include_defaults=False).load([task | {"num_fewshot": shots} | TASKS[path.name]])
    start = time.monotonic()
    output = lm_eval.evaluate(backend, loaded, limit, bootstrap_iters=0)
    sums = [response[0] for sample in output["samples"]["t"] for response in sample["filtered_resps"]]
    return time.monotonic() - start, output["results"]["t"]["acc,none"], np.array(sums)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=48, help="questions; a third as many with shots")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[4, 16])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    model = qlora_kit.load(args.model, dtype="float32")
    assert model.engine.planner  # the probe is not timed, as loading isn't
    peers = [
        HFLM(args.model, dtype="float32", device=str(model.base.backend.device), batch_size=n) for n in args.batch_sizes
    ]
    for name, shots in [*((name, 0) for name in TASKS), ("arc_easy.jsonl", 5)]:
        work = find(args.data, name), shots, args.limit // 3 if shots else args.limit
        with working():
            seconds, acc, sums = run(PackedLM(model), *work)
        best, peer_acc, peer_sums = min((run(peer, *work) for peer in peers), key=lambda result: result[0])
        print(
            f"{name:26}{shots} shots  kit {seconds:5.1f} s  HFLM {best:5.1f} s  {best / seconds:5.2f}x  "
            f"acc {acc:.3f} and {peer_acc:.3f}  largest difference {np.abs(sums - peer_sums).max():.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
