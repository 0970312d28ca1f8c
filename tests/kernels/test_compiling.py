import shutil

import pytest
import torch

from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.kernels import compiling, elementwise
from qlora_kit.packing import build_pack

import tiny
from driving import our_gradients, prepared

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on CPU")


@needs_compiler
def test_compiled_kernels_are_right_and_compile_once_for_all_packs(family, capsys):
    engine = prepared(family("qwen3")[1], compiled=True)
    stock = tiny.stock_tuned(*family("qwen3"))
    with torch.compiler.set_stance("fail_on_recompile"):  # and `fullgraph` has ruled out graph breaks
        for seed, recomputing in enumerate([Recomputation(), Recomputation(1), Recomputation(2, 2)]):
            examples = tiny.forest(seed, count=4 + 5 * seed, longest=90)
            tiny.stock_loss(stock, examples)
            assert tiny.worst_error(our_gradients(engine, examples, recomputing)[1], tiny.gradients(stock)) < 1e-4
            engine.paths.fast.score(build_pack(examples), recomputing)  # as validation does
    assert str(engine.paths) == "compiled packed" and "Going on without" not in capsys.readouterr().err


@pytest.mark.parametrize("fault", [lambda *x: 1 / 0, lambda *x: 1.1 * elementwise.gated(*x)], ids=["raises", "wrong"])
def test_a_compiled_kernel_that_fails_is_dropped_alone(family, monkeypatch, capsys, fault):
    monkeypatch.setattr(compiling, "_compile", lambda function: fault if function is elementwise.gated else function)
    engine = prepared(family("llama")[1], compiled=True)
    assert (engine.paths.fast.name, engine.paths.rejected) == ("compiled packed", [])
    assert [name for name, kernel in vars(engine.paths.fast.kernels).items() if kernel.has_failed] == ["gated"]
    assert capsys.readouterr().err.count("Going on without the compiled gated") == 1


def test_a_variant_that_is_first_met_in_mid_run_is_checked_too(monkeypatch):
    monkeypatch.setattr(compiling, "_compile", lambda _: lambda x, power: x**2)
    kernel, x = compiling.Compiled(torch.pow), torch.full((5, 3), 2.0)
    assert kernel(x, 2).eq(4).all() and not kernel.has_failed
    assert kernel(x, 3).eq(8).all() and kernel.has_failed
