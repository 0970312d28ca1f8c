"""The rehearsal notices faults, and the kit survives those that a GPU can have. It needs the CUDA build of torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs the CUDA build of torch")
PROGRAM = """
import gc, json, os, pathlib, sys
gc.set_threshold(1_000_000)  # or a third of the time goes into searching the libraries for garbage
del os.environ["CUDA_VISIBLE_DEVICES"]
import rehearsal
install = rehearsal.Watch.install

def install_with_fault(watch):
    import torch
    from qlora_kit.kernels import elementwise
    gated = elementwise.gated
    {fault}
    install(watch)

rehearsal.Watch.install = install_with_fault
result = rehearsal.rehearse("4090", rehearsal.Scene("tiny", "shared", steps={steps}), pathlib.Path(sys.argv[1]))
import torch
torch.randn(3, device="cuda")  # a capture that was left open would refuse this
torch.cuda.empty_cache()
pools = {{tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}} - {{(0, 0)}}
print(json.dumps(result | {{"stream": torch.cuda.current_stream().cuda_stream, "pools": len(pools)}}), flush=True)
os._exit(0)
"""


def rehearse(folder, fault="", steps=3):
    command = [sys.executable, "-c", PROGRAM.format(fault=fault, steps=steps), str(folder)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1] / "benchmarks", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_first_capture_succeeds_and_a_step_is_then_a_few_launches(tmp_path):
    result = rehearse(tmp_path, steps=40)
    assert result["faults"] == []
    assert result["counts"][1] < 50


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "elementwise.gated = lambda g, *x: gated(g, *x) * (g.max().item() if g.is_cuda else 1)",
            "a step waits for the device",
        ),
        ("elementwise.gated = lambda g, *x: gated(g, *x) * torch.ones(g.shape[1])", "the same device"),
        ("torch.empty(2**30, device='cuda')", "loading takes more"),
    ],
)
def test_it_notices(tmp_path, fault, message):
    assert message in " ".join(rehearse(tmp_path, fault)["faults"])


@pytest.mark.parametrize("mistake", ["g.max().item()", "1 / 0"])
def test_a_failed_capture_leaves_nothing_behind(tmp_path, mistake):
    fault = (
        f"elementwise.gated = lambda g, *x: (torch.cuda.is_current_stream_capturing() and {mistake}, gated(g, *x))[1]"
    )
    result = rehearse(tmp_path, fault, steps=40)
    assert [fault.partition(":")[0] for fault in result["faults"]] == ["Going on without CUDA graphs"]
    assert (result["stream"], result["pools"]) == (0, 0)
