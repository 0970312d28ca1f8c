import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file

import qlora_kit
from qlora_kit import UserError
from qlora_kit.adapters.applying import projection_of
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.kernels.dora import project_with_magnitudes

import tiny
from driving import losses, our_gradients, prepared, weights


def dora_adapter(model, folder):
    path = f"{tiny.random_adapter(model, folder, use_dora=True)}/adapter_model.safetensors"
    save_file({n: t * (0.5 + torch.rand_like(t)) if "magnitude" in n else t for n, t in load_file(path).items()}, path)
    return str(folder)


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_gradients_equal_pefts(family, tmp_path, name):
    adapter, examples = dora_adapter(family(name)[0], tmp_path / "dora"), tiny.forest()
    stock, engine = tiny.stock_tuned(family(name)[0], adapter), prepared(adapter)
    loss, expected = tiny.stock_loss(stock, examples), tiny.gradients(stock)
    assert str(engine.paths) == "packed"
    for recomputation in (Recomputation(), Recomputation(2, slices=3)):
        got = our_gradients(engine, examples, recomputation)
        assert got[0] == pytest.approx(loss, rel=1e-5) and tiny.worst_error(got[1], expected) < 1e-4


def test_dropout_as_peft_applies_it(family, tmp_path):
    model = tiny.stock_tuned(family("qwen2")[0], dora_adapter(family("qwen2")[0], tmp_path / "dora"), kind="none")
    layer = next(module for module in model.modules() if isinstance(module, LoraLayer))
    layer.lora_dropout["default"] = torch.nn.Dropout(0.3)
    projection, keys = projection_of(layer, torch.Generator()), torch.randint(2**31, [9], dtype=torch.int32) | 1
    layer.lora_dropout["default"].forward = lambda x: x * projection.dropout.kept(keys) / 0.7
    x, outcomes = torch.randn(9, 64, requires_grad=True), []
    for y in (project_with_magnitudes(x, [projection], keys)[0], layer.train()(x)):
        y.square().sum().backward()
        outcomes.append({"y": y.detach(), "x": x.grad, **tiny.gradients(layer)})
        x.grad = None
    assert tiny.worst_error(*outcomes) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_starts_as_the_base_and_exports(config, tmp_path, capsys, dtype):
    config["quantization"]["compute_dtype"], config["lora"]["dropout"] = dtype, 0.1 * (dtype == "float32")
    plain = qlora_kit.train(config, f"output_dir={tmp_path}/plain", "train.max_steps=1")
    run = qlora_kit.train(config, "lora.dora=true")
    assert "stock" not in capsys.readouterr().err
    assert losses(run)[0] == pytest.approx(losses(plain)[0], rel=1e-6)
    assert qlora_kit.inspect(config, "lora.dora=true").setup.trainable == sum(t.numel() for t in weights(run).values())
    assert qlora_kit.export(run, tmp_path / "merged").kl < 1e-3


def test_what_peft_cant_do_is_refused(config, family):
    with pytest.raises(UserError, match="stacks of experts"):
        qlora_kit.inspect(config, "lora.dora=true", f"model={family('moe')[0]}")
    with pytest.raises(UserError, match="shard_base"):
        qlora_kit.inspect(config, "lora.dora=true", "train.shard_base=true")
