"""Products in 8 bits: near the exact ones, only in training steps, and only where the user asked."""

import numpy as np
import pytest
import torch

import qlora_kit
from qlora_kit import UserError
from qlora_kit.backend import Cpu, backend_of
from qlora_kit.kernels.int8 import Int8
from qlora_kit.kernels.linear import Factors, Projection, project

import tiny
from driving import losses

INT8 = "quantization.products=int8"


def error(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("has_vnni", [False, True])
@pytest.mark.parametrize("rows", [3, 40])
def test_integer_products_are_exact(rows, has_vnni):
    backend = Cpu(torch.device("cpu"))
    backend.lacks_vnni = not has_vnni
    x, weight = torch.randint(-63, 64, (rows, 128)), torch.randint(-127, 128, (64, 128))
    x[0], weight[0] = 63, 127
    assert backend.integer_product(x.char(), weight.char()).long().equal(x @ weight.T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_and_gradients_are_near_the_exact_ones(dtype):
    torch.manual_seed(0)
    weight, a, b, x, dy = map(torch.randn, [(192, 128), (4, 128), (192, 4), (50, 128), (50, 192)])
    x[7], dy[9] = 0, 0
    factors, x = Factors(a.requires_grad_(), b.requires_grad_(), 0.1), x.to(dtype).requires_grad_()
    (y,) = project(x, [Projection(weight.to, None, factors, int8=Int8())])
    y.backward(dy.to(dtype))
    merged = (weight + 0.1 * b @ a).detach().double()
    assert 5e-3 < error(y, x.double() @ merged.T) < 0.02
    assert 5e-3 < error(x.grad, dy.double() @ merged) < 0.02
    assert error(b.grad, 0.1 * dy.double().T @ x.double() @ a.double().T) < 0.01
    assert not y[7].any() and not x.grad[9].any()


def test_one_huge_activation_leaves_the_others_their_digits():
    x = torch.randn(20, 128).index_fill(1, torch.tensor([5]), 300)  # unrotated, they would be rounded in steps of 2.4
    (y,) = project(x, [Projection(torch.eye(128).to, int8=Int8())])
    assert (y - x).std() < 0.25


def test_an_overflow_stays_visible_to_loss_scaling():
    x = torch.randn(20, 64).index_fill(0, torch.tensor([3]), torch.inf)
    (y,) = project(x, [Projection(torch.randn(64, 64).to, int8=Int8())])
    assert y.isfinite().all(1).tolist() == [row != 3 for row in range(20)]


@pytest.mark.parametrize("shape", [(64, 96), (96, 64)])
def test_other_widths_stay_exact(shape):
    weight, x = torch.randn(shape), torch.randn(20, shape[1])
    assert error(project(x, [Projection(weight.to, int8=Int8())])[0], x.double() @ weight.double().T) < 1e-6


@pytest.mark.parametrize("setting", ["lora.dropout=0", "lora.dropout=0.1", "lora.dora=true"])
def test_a_run_follows_the_exact_one_and_validates_exactly(config, tmp_path, capsys, setting):
    config["data"]["eval"] = config["data"]["train"]
    exact = qlora_kit.train(config, setting, f"output_dir={tmp_path}/exact")
    run = qlora_kit.train(config, setting, INT8)
    assert "products in 8 bits" in capsys.readouterr().err
    assert 1e-6 < np.abs(np.divide(losses(run), losses(exact)) - 1).max() < 0.01
    scored = qlora_kit.eval(run, config["data"]["train"], dtype="float32", with_base=False)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(scored.results["train"]["loss"], rel=1e-6)


def test_it_is_refused_where_it_would_do_nothing_or_harm_and_is_not_inherited(config, tmp_path):
    with pytest.raises(UserError, match="is for quantized weights"):
        qlora_kit.train(config, INT8, "quantization.type=none")
    run = qlora_kit.train(config, INT8, "train.max_steps=1")
    with pytest.raises(UserError, match=r"quantization\.products was 'int8'"):
        qlora_kit.train(config, "train.max_steps=2")
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2)
    then = [f"data.train={pairs}", f"lora.init_from={run.path}", f"output_dir={tmp_path}/next"]
    with pytest.raises(UserError, match="DPO learns from small differences"):
        qlora_kit.train(config, *then, INT8)
    assert losses(qlora_kit.train(config, *then)) == pytest.approx([np.log(2)])


def test_a_kernel_that_clips_is_dropped(monkeypatch, capsys):
    backend = Cpu(torch.device("cpu"))
    monkeypatch.setattr(backend, "integer_product", lambda *f: backend_of("cpu").integer_product(*f).clamp(max=2**15))
    monkeypatch.setattr("qlora_kit.kernels.int8.backend_of", lambda _: backend)
    assert Int8().rounded(torch.randn(20, 64)) is None
    assert "Going on without products in 8 bits" in capsys.readouterr().err
