"""Runs contenders in turn on the same work, and reports them side by side."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

RESULTS = Path(__file__).parent / "results"


def settings(model: str, data: dict[str, Any], batch: int, steps: int, rank: int, **train: Any) -> dict[str, Any]:
    fixed = {"learning_rate": 2e-4, "schedule": "constant", "warmup": 0, "shuffle": False, "samples": 0}
    return {
        "model": model,
        "lora": {"r": rank, "alpha": 2 * rank},
        "data": data,
        "train": {"batch_size": batch, "max_steps": steps, **fixed, **train},
    }


class Race:
    def __init__(self, title: str, folder: Path, config: dict[str, Any], timeout: float = 3600, warmup: int = 1):
        self.title, self.folder, self.timeout, self.warmup = title, folder, timeout, warmup
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        subprocess.run(self._command("prepare"), check=True)
        self.work = json.loads((folder / "work.json").read_text())
        self.first: dict[str, Any] | None = None
        steps = self.work["steps"][self.warmup :]
        sharing = sum(step["unshared"] for step in steps) / sum(step["rows"] for step in steps)
        limit = f"{self.work['dtype']} products at {self.work['limit'] / 1e9:,.0f} GFLOP/s"
        print(f"\n{title}: {limit}, sharing {sharing:.2f}x")
        print(f"{'':34}tokens/s  first's lead  of limit  first step  whole run  peak GiB  loss gap", flush=True)

    def _command(self, name: str, python: str = sys.executable) -> list[str]:
        return [python, str(Path(__file__).with_name("contender.py")), str(self.folder), name]

    def run(self, name: str, python: str = sys.executable) -> dict[str, Any] | None:
        """Speed is over the steps after the warm-up. A contender that fails is reported, and the race goes on."""
        metrics, log = self.folder / name / "metrics.jsonl", self.folder / f"{name}.log"
        shutil.rmtree(self.folder / name, ignore_errors=True)  # of an earlier round
        start, first_step = time.monotonic(), None
        with log.open("w") as file:
            process = subprocess.Popen(self._command(name, python), stdout=file, stderr=file, cwd=self.folder)
        while process.poll() is None:
            time.sleep(0.05)
            if first_step is None and metrics.exists() and metrics.stat().st_size:
                first_step = time.monotonic() - start
            if time.monotonic() - start > self.timeout:
                process.kill()
        whole = time.monotonic() - start
        if process.returncode:
            reason = "".join(log.read_text().strip().splitlines()[-1:])[:300]
            print(f"{name:34}failed with status {process.returncode}: {reason}", flush=True)
            self._save({"contender": name, "error": log.read_text()[-4000:]})
            return None
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
        seconds, steps = lines[-1]["elapsed"] - lines[self.warmup - 1]["elapsed"], self.work["steps"][self.warmup :]
        result = {
            "contender": name,
            "tokens_per_second": sum(step["tokens"] for step in steps) / seconds,
            "share_of_limit": sum(step["flops"] for step in steps) / seconds / self.work["limit"],
            "first_step_seconds": first_step or whole,
            "whole_seconds": whole,
            "peak_bytes": int((self.folder / name / "peak").read_text()),
            "losses": [line["loss"] for line in lines],
        }
        self.first = self.first or result
        gap = max(abs(a - b) / b for a, b in zip(result["losses"], self.first["losses"], strict=True))
        share = f"{result['share_of_limit']:.0%}" if name.startswith("kit") else ""
        speed, lead = result["tokens_per_second"], self.first["tokens_per_second"] / result["tokens_per_second"]
        print(
            f"{name:34}{speed:8,.0f}{lead:13.2f}x{share:>10}{result['first_step_seconds']:11.1f}s{whole:10.1f}s"
            f"{result['peak_bytes'] / 2**30:10.2f}{gap:10.1e}"
            + "  LOSSES DISAGREE"
            * (gap > (0.005 if self.work["dtype"] == "float32" else 0.05)),
            flush=True,
        )
        self._save(result)
        return result

    def show_medians(self, rounds: list[list[dict[str, Any] | None]]) -> None:
        speeds = {}
        for results in zip(*rounds, strict=True):
            if done := [result for result in results if result]:
                speeds[done[0]["contender"]] = median(result["tokens_per_second"] for result in done)
        for name, speed in speeds.items():
            print(f"{'median of ' + name:34}{speed:8,.0f}{next(iter(speeds.values())) / speed:13.2f}x", flush=True)

    def _save(self, result: dict[str, Any]) -> None:
        RESULTS.mkdir(exist_ok=True)
        with (RESULTS / "races.jsonl").open("a") as file:
            file.write(json.dumps({"race": self.title, **result}) + "\n")
