import os
import subprocess
import sys
from importlib.metadata import distributions

import pytest
import torch
from bitsandbytes.functional import has_avx512bf16

from qlora_kit.backend import backend_of
from qlora_kit.process import KERNEL_BYTES, KERNELS_KEPT, container, imports, threads


@pytest.mark.skipif(not has_avx512bf16(), reason="only a CPU with bfloat16 compiles a kernel for each shape")
def test_ever_new_shapes_take_no_more_memory_than_planned():
    program = """
import torch
from qlora_kit.backend import backend_of, release_memory

for rows in range(200, 1200):
    torch.ones(rows, 64).bfloat16() @ torch.ones(64, 64).bfloat16()
    if rows in (200, 1199):
        release_memory()
        print(backend_of("cpu").used_memory())
"""
    first, last = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert last - first < 1.5 * KERNELS_KEPT * KERNEL_BYTES


@pytest.mark.parametrize(
    "files",
    [
        {  # a job inside a group that has the limit
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 4000\nactive_file 300\ninactive_file 700\n",
        },
        {  # version 1, where the container sees its own group as the root
            "proc/self/cgroup": "4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1000\n",
        },
    ],
)
def test_a_containers_limit_is_what_is_free(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(container, "ROOT", tmp_path)
    assert backend_of("cpu").free_memory() == 5000


@pytest.mark.parametrize("first", ["peft.tuners.lora.bnb", "qlora_kit.training.optimizer", "qlora_kit.exporting.merge"])
def test_importing_bitsandbytes_cannot_fetch_a_kernel(first):
    """It tries on CPUs with bfloat16, through `kernels`. In a new process, since the first import decides."""
    program = f"""
import sys, kernels, qlora_kit

class Watch:
    def find_spec(self, name, *_):
        if name == "bitsandbytes.backends.cpu.ops":
            print("hidden:", sys.modules["kernels"] is None)

sys.meta_path.insert(0, Watch())
import {first}
print("restored:", sys.modules["kernels"] is kernels)
"""
    if not any(distributions(name="kernels")):
        pytest.skip("needs the kernels package")
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines() == ["hidden: True", "restored: True"]


@pytest.mark.parametrize(
    ("percents", "own", "expected"),
    [([10, 0], None, None), ([100, 5], None, "PASSIVE"), ([100, 5, 0, 0], None, None), ([100, 5], "ACTIVE", "ACTIVE")],
)
def test_threads_sleep_only_if_other_work_leaves_too_few_cores(monkeypatch, percents, own, expected):
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": own} if own else {})
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: percents)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 2)
    threads.sleep_if_busy()
    assert os.environ.get("OMP_WAIT_POLICY") == expected


def test_the_product_of_few_rows_with_a_wide_weight():
    x, weight, bias = torch.randn(2, 3, 2048), torch.randn(2050, 2048), torch.randn(2050)
    expected = x.double() @ weight.double().T + bias
    assert torch.allclose(backend_of("cpu").product_of_few_rows(x, weight, bias).double(), expected, atol=1e-3)


@pytest.mark.parametrize(("release", "hidden"), [("5.17.0", "fla"), ("5.25.1", "fla"), ("5.26.0", None), ("6.0", None)])
def test_fla_is_hidden_only_from_a_transformers_that_would_call_it_on_a_cpu(monkeypatch, release, hidden):
    monkeypatch.setattr(imports, "version", lambda _: release)
    assert imports.package_to_hide_from("transformers.models.qwen3_5.modeling_qwen3_5") == hidden
    assert imports.package_to_hide_from("qlora_kit.kernels.mixers") is None
