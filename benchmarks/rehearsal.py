"""Whole training runs on GPUs that aren't here: `python benchmarks/rehearsal.py`. It needs the CUDA build of torch.

Each run is `qlora_kit.train`, unchanged, on a pretend card that computes nothing (pretend_gpu.py). It fails on

- any error, such as a tensor on the wrong device or an argument that a kernel refuses;
- a kernel that doesn't compile or doesn't fit the card, and any other fall back from the tuned path;
- a step that waits for the device more than once, besides once for each pass through a layer of experts;
- memory beyond the plan or the limit, while loading or after.

It can't see values, time, races between streams, cuDNN, NCCL, or what cuBLAS refuses. Its figures are not measurements.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any

from gpu import CASES, write_data
from pretend_gpu import CARDS, PretendGpu
from race import settings
from shapes import write_hollow

ROOT = Path(__file__).parents[1]
GiB = 2**30
# What the kit says when it leaves the tuned path.
SETBACKS = ("; not ", "Going on with")


@dataclass(frozen=True)
class Scene:
    model: str
    case: str  # of gpu.py
    steps: int = 4
    is_long_run: bool = False  # it compiles and records graphs, as if it had many more steps
    cards: tuple[str, ...] = tuple(CARDS)
    batch: int | None = None  # in place of the case's own
    is_fp8: bool = False
    overrides: tuple[str, ...] = ()
    waits: int = 1  # for the device, in a step


OPTIONS = ("lora.dropout=0.1", "data.added_tokens=[<new>]", "train.optimizer=paged_adamw_8bit")
LIMIT, CALIBRATED = "train.memory_limit", "quantization.rounding=calibrated"
SCENES = {
    "starter": Scene("configs/llama.yaml", "as shipped"),
    "one pass": Scene("Llama-3.1-8B", "full", cards=("H100",), batch=2),
    "larger": Scene("Llama-3.1-8B", "full", cards=("H100",), batch=6),
    "lean": Scene("Llama-3.1-8B", "lean"),
    "long": Scene("Llama-3.1-8B", "long", steps=2, cards=("3090", "4090", "H100", "5090")),
    "chat": Scene("Llama-3.1-8B", "chat", steps=30, cards=("T4", "4090")),
    "shared": Scene("Llama-3.1-8B", "shared"),
    "full": Scene("Qwen3-8B", "full", is_long_run=True),
    "small": Scene("Qwen3-0.6B", "shared", steps=12, is_long_run=True),
    "options": Scene("Qwen3-0.6B", "chat", cards=("T4", "4090"), overrides=OPTIONS),
    "fp8": Scene("Qwen3-1.7B", "chat", cards=("T4", "4090"), is_fp8=True),
    "windows": Scene("Gemma-3-1B", "chat", steps=20, is_long_run=True),
    "delta": Scene("Qwen3.5-9B", "shared", cards=("T4", "4090", "H100")),
    "wide": Scene("Gemma-4-E4B", "chat", cards=("4090", "H100")),
    "on host": Scene("Gemma-4-E4B", "lean", cards=("4090",), waits=3),
    # A layer of experts waits once, and again if it is recomputed.
    "experts": Scene("Qwen3-30B-A3B", "single", 2, cards=("4090",), overrides=(f"{LIMIT}=20GiB",), waits=2 * 48 + 1),
    "many": Scene("Qwen3.5-35B-A3B", "single", 2, cards=("4090",), overrides=(f"{LIMIT}=22GiB",), waits=2 * 40 + 1),
    "beside": Scene("Gemma-4-26B-A4B", "single", 2, cards=("4090",), overrides=(f"{LIMIT}=18GiB",), waits=2 * 30 + 1),
    "mxfp4": Scene("gpt-oss-20b", "single", 2, cards=("4090",), overrides=(f"{LIMIT}=15GiB",), waits=2 * 24 + 1),
    "rounding": Scene("Qwen3-1.7B", "chat", 8, cards=("T4", "4090"), overrides=(CALIBRATED, f"{LIMIT}=3GiB")),
    "pairs": Scene("Qwen3-1.7B", "pairs", 12, is_long_run=True, cards=("T4", "H100"), waits=2),  # one for the reference
    "dora": Scene("Qwen3-1.7B", "chat", cards=("T4", "H100"), overrides=("lora.dora=true",)),
    "capped": Scene("Gemma-2-2B", "chat", cards=("T4", "4090")),
}


def make_config(scene: Scene, folder: Path) -> Any:
    import qlora_kit

    if scene.model.endswith(".yaml"):
        return qlora_kit.load_config(ROOT / scene.model, [f"output_dir={folder}/run"])
    write_hollow(scene.model, folder / "model", scene.is_fp8)
    batch, limits = CASES[scene.case]
    batch = scene.batch or batch
    data = write_data(folder / "train.jsonl", scene.case, batch * scene.steps, 1)
    config = settings(f"{folder}/model", data | {"eval": data["train"]}, batch, scene.steps, 16, samples=1, **limits)
    return qlora_kit.load_config(config | {"output_dir": f"{folder}/run"}, scene.overrides)


class Watch:
    """Counts what each step asks of the card."""

    def __init__(self, gpu: PretendGpu, is_compiled: bool, most_waits: int):
        self.gpu, self.is_compiled, self.most_waits = gpu, is_compiled, most_waits
        self.operations = 0  # of the second step, views included
        self.waits: list[str] = []  # since the last step, by the line that caused each
        self.launches: list[int] = []  # of each step
        self.loading_peak = 0
        gpu.on_wait = self._note_wait

    def _note_wait(self) -> None:
        ours = [frame for frame in traceback.extract_stack() if "qlora_kit" in frame.filename]
        self.waits.append(f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "the backward pass")

    def _seeing_operations(self) -> Any:
        """torch and Triton refuse a tensor on the host, but bitsandbytes would hand its address to the kernel."""
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode

        watch = self

        class Mode(TorchDispatchMode):
            def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
                watch.operations += 1
                if operator.namespace == "bitsandbytes":
                    tensors = [a for a in arguments if isinstance(a, torch.Tensor)]
                    if any(tensor.is_cpu and not getattr(tensor, "is_paged", False) for tensor in tensors):
                        watch.gpu.faults.append(f"{operator} gets a tensor on the host")
                return operator(*arguments, **options or {})

        return Mode()

    def install(self) -> None:
        from qlora_kit.calibration.twins import Twins
        from qlora_kit.training import loop, trainer

        load_model, take_step, sample_answers = trainer.load_model, loop.Loop._take_step, trainer.sample_answers

        def watched_loading(*arguments: Any, **options: Any) -> Any:
            model = load_model(*arguments, **options)
            self.loading_peak = self.gpu.peak_bytes
            return model

        def watched_step(*arguments: Any) -> Any:
            self.waits.clear()
            before = self.gpu.launches
            with self._seeing_operations() if len(self.launches) == 1 and not self.is_compiled else nullcontext():
                result = take_step(*arguments)
            self.launches.append(self.gpu.launches - before)
            if len(self.waits) > self.most_waits and len(self.launches) > 1:  # the first step may try a kernel out
                self.gpu.faults.append(f"a step waits for the device at {dict(Counter(self.waits))}")
            return result

        def answers_that_end(*arguments: Any) -> Any:
            self.gpu.flags_are_true = True
            return sample_answers(*arguments)

        def always_better(*arguments: Any) -> Any:
            self.gpu.flags_are_true = True
            rounded = round_matrix(*arguments)
            self.gpu.flags_are_true = False
            return rounded

        round_matrix, Twins._round = Twins._round, always_better
        trainer.load_model, trainer.sample_answers = watched_loading, answers_that_end
        loop.Loop._take_step = watched_step


def make_up_routing() -> None:
    """The pretend card would say that no expert has a token. Here the busiest has about four times the mean."""
    import numpy as np

    from qlora_kit.kernels import experts

    read_counts = experts.read_counts

    def made_up(sorted_experts: Any, count: int) -> Any:
        read_counts(sorted_experts, count)
        shares = np.geomspace(1, 0.02, count)
        return np.random.default_rng(0).multinomial(len(sorted_experts), shares / shares.sum())  # alike if recomputed

    experts.read_counts = made_up


def use(run: Any, data: str, gpu: PretendGpu) -> None:
    """The other verbs, which need only end without an error."""
    import qlora_kit

    gpu.flags_are_true = True
    qlora_kit.eval(run, [data], limit=8)
    qlora_kit.compare(run, run, data, limit=8)
    qlora_kit.chat(run, "One tea, please.", temperature=0.7)


def rehearse(card: str, scene: Scene, folder: Path) -> dict[str, Any]:
    gpu = PretendGpu(CARDS[card], folder)
    import torch

    import qlora_kit

    config, watch, log = make_config(scene, folder), Watch(gpu, scene.is_long_run, scene.waits), io.StringIO()
    plan = qlora_kit.plan(config)
    watch.install()
    make_up_routing()
    if scene.is_long_run:
        from qlora_kit.engine import graphs
        from qlora_kit.engine.memory import budget

        budget.COMPILE_FROM = graphs.FEWEST_USES = 0
    try:
        with redirect_stderr(log):
            run = qlora_kit.train(config)
            allocated, held = torch.cuda.max_memory_allocated(), gpu.peak_bytes
            if scene.model.endswith(".yaml"):
                use(run, config.data.train[0].path, gpu)
    finally:
        print(log.getvalue(), file=sys.stderr)

    faults = gpu.faults + [line for line in log.getvalue().splitlines() if any(words in line for words in SETBACKS)]
    is_calibrated = CALIBRATED in scene.overrides  # that comes before loading, and may take up to the limit
    if not is_calibrated and watch.loading_peak > plan.peak_bytes - plan.parts["activations"]:
        faults.append("loading takes more than the plan has before any activations")
    if allocated > plan.peak_bytes:
        faults.append("the tensors take more than the plan")
    if held > plan.limit_bytes:
        faults.append("the allocator holds more than the limit")
    sizes = {"loading": watch.loading_peak, "tensors": allocated, "held": held, "plan": plan.peak_bytes}
    return {"counts": [watch.operations, median_low(watch.launches)], "bytes": sizes, "faults": faults}


def report(card: str, name: str, verbose: bool) -> tuple[bool, str]:
    """Whether the scene passes, and its lines of the table. It runs apart: a process can pretend only one card."""
    title = f"{name:9}{SCENES[name].model:22}{card:9}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--cards", card, "--scenes", name, "--inside", folder]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # Its tuning of kernels is meaningless, and must not be found by a real run.
        environment |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}
        environment["HF_ASSETS_CACHE"] = f"{folder}/cache"
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
        if done.returncode:
            return False, f"{title}FAILED with status {done.returncode}:\n{done.stderr}"
        result = json.loads(Path(folder, "result.json").read_text())
    counts = "".join(f"{count:11,}" if count else " " * 11 for count in result["counts"])
    lines = [title + counts + "".join(f"{size / GiB:9.2f}" for size in result["bytes"].values())]
    lines += [f"{title}FAILED: {fault}" for fault in dict.fromkeys(result["faults"])]
    return not result["faults"], "\n".join([*lines, done.stderr] if verbose else lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--verbose", action="store_true", help="show what each run prints")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        result = rehearse(args.cards[0], SCENES[args.scenes[0]], args.inside)
        (args.inside / "result.json").write_text(json.dumps(result))
        os._exit(0)  # torch's destructors would call the card after Python has gone

    print("Rehearsed, not measured. Counts are for one step, and memory is the peak in GiB.")
    print(f"{'':40} operations   launches  loading  tensors     held     plan")
    wanted = [(card, name) for name in args.scenes for card in args.cards if card in SCENES[name].cards]
    failures = 0
    with ThreadPoolExecutor(2) as pool:
        for has_passed, text in pool.map(lambda pair: report(*pair, args.verbose), wanted):
            print(text, flush=True)
            failures += not has_passed
    print(f"{len(wanted) - failures} of {len(wanted)} passed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
