import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from transformers import get_scheduler

import qlora_kit
from qlora_kit import UserError
from qlora_kit.cli import main
from qlora_kit.engine.engine import Engine
from qlora_kit.training.objectives import Supervised

import tiny
from driving import losses, weights


@pytest.mark.parametrize(
    ("optimizer", "tolerance"), [("adamw", 1e-4), ("paged_adamw_32bit", 1e-4), ("paged_adamw_8bit", 0.03)]
)
def test_a_whole_run_equals_a_plain_pytorch_loop(config, family, optimizer, tolerance):
    """Its last step is short, and every step is clipped."""
    config["train"] |= {"shuffle": False, "schedule": "linear", "warmup": 0, "max_grad_norm": 0.3, "weight_decay": 0.1}
    run = qlora_kit.train(config, f"lora.init_from={family('llama')[1]}", f"train.optimizer={optimizer}")
    model, examples = tiny.stock_tuned(*family("llama")), tiny.examples_of(qlora_kit.inspect(config))
    adamw = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-3, weight_decay=0.1)
    schedule = get_scheduler("linear", adamw, 0, 6)
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]
    for start, line in zip(range(0, 22, 4), run.metrics, strict=True):
        batch = examples[start : start + 4]
        assert line["loss"] == pytest.approx(tiny.stock_loss(model, batch), rel=tolerance)
        assert line["grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item(), rel=3 * tolerance
        )
        assert line["learning_rate"] == pytest.approx(schedule.get_last_lr()[0])
        assert line["tokens"] == sum(len(example.ids) for example in batch)
        adamw.step(), schedule.step(), adamw.zero_grad()
    expected = {name.replace(".default", ""): p.detach() for name, p in model.named_parameters() if p.requires_grad}
    assert tiny.overall_error(weights(run), expected) < tolerance


@pytest.mark.parametrize("name", ["llama", "gpt2", "moe", "hybrid"])
def test_stock_peft_loads_the_adapter_and_gets_our_loss(config, family, name):
    config["model"] = family(name)[0]
    run = qlora_kit.train(config, f"data.eval={config['data']['train']}", "lora.rslora=true")
    examples = tiny.examples_of(qlora_kit.inspect(config))
    loss = tiny.stock_loss(tiny.stock_tuned(config["model"], run.path / "adapter"), examples, backward=False)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < tiny.stock_loss(tiny.stock_model(config["model"]), examples, backward=False) - 0.1


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_validation_doesnt_change_the_training(config, family, tmp_path, name):
    settings = [f"model={family(name)[0]}", "lora.dropout=0.2"]
    plain = qlora_kit.train(config, *settings)
    watched = qlora_kit.train(
        config, *settings, f"output_dir={tmp_path}/b", f"data.eval={config['data']['train']}", "train.eval_every=1"
    )
    assert losses(watched) == losses(plain)
    assert tiny.worst_error(weights(watched), weights(plain)) == 0
    assert losses(qlora_kit.train(config, settings[0], restart=True))[1:] != losses(watched)[1:]


def test_early_stopping_keeps_the_best_adapter(config, tmp_path):
    config["data"]["eval"] = tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.pairs(6, seed=5))
    run = qlora_kit.train(config, "train.epochs=60", "train.learning_rate=0.03", "train.patience=2")
    curve = [line["eval_loss"] for line in run.metrics if "eval_loss" in line]
    assert len(curve) < 60
    assert curve.index(min(curve)) == len(curve) - 3
    kept = qlora_kit.eval(run, [config["data"]["eval"]], dtype="float32").results["eval"]["loss"]
    assert kept == pytest.approx(min(curve), rel=1e-5)


def poison(monkeypatch, calls):
    terms, count = Supervised.count, iter(range(1, 10**6))
    monkeypatch.setattr(Supervised, "count", lambda *x: terms(*x) * (math.nan if next(count) in calls else 1))


def test_an_update_that_isnt_finite_is_left_out(config, monkeypatch, tmp_path):
    expected = qlora_kit.train(config, "train.max_steps=2", "train.schedule=constant", f"output_dir={tmp_path}/b")
    poison(monkeypatch, {3})
    run = qlora_kit.train(config, "train.max_steps=3", "train.schedule=constant")
    assert run.metrics[2]["grad_norm"] is None
    assert tiny.worst_error(weights(run), weights(expected)) == 0


def test_if_it_lasts_the_run_stops_with_its_last_good_checkpoint(config, monkeypatch, tmp_path):
    poison(monkeypatch, range(4, 99))
    with pytest.raises(UserError, match="5 such steps"):
        qlora_kit.train(config, "train.epochs=3", "train.save_every=1")
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-2", "step-3"]


def test_float16_redoes_a_step_that_overflows(config, monkeypatch, tmp_path):
    expected = qlora_kit.train(config, f"output_dir={tmp_path}/b")
    monkeypatch.setattr("qlora_kit.training.loop.FLOAT16_SCALE", 2.0**24)
    run = qlora_kit.train(config, "quantization.compute_dtype=float16")
    assert losses(run) == pytest.approx(losses(expected), rel=2e-3)
    assert [line["grad_norm"] for line in run.metrics] == pytest.approx(
        [line["grad_norm"] for line in expected.metrics], rel=0.02
    )
    assert 1 < json.loads((run.path / "checkpoints/step-6/state.json").read_text())["progress"]["loss_scale"] < 2**24


def test_a_batch_that_no_scale_can_mend_leaves_the_scale_alone(config, monkeypatch):
    backward = Engine.backward

    def third_is_poisoned(self, groups, objective, gradient, scale):
        loss = backward(self, groups, objective, gradient, scale)
        gradient[0] += math.nan if len((run_folder / "metrics.jsonl").read_text().splitlines()) == 2 else 0
        return loss

    run_folder = Path(config["output_dir"])
    monkeypatch.setattr("qlora_kit.training.loop.FLOAT16_SCALE", 256.0)
    monkeypatch.setattr(Engine, "backward", third_is_poisoned)
    run = qlora_kit.train(config, "quantization.compute_dtype=float16")
    assert [line["step"] for line in run.metrics if line["grad_norm"] is None] == [3]
    assert json.loads((run.path / "checkpoints/step-6/state.json").read_text())["progress"]["loss_scale"] == 256


def test_what_the_user_sees(config_file, tmp_path, capsys):
    assert main(["train", config_file, "train.samples=2", "data.eval=0.2"]) == 0
    out, err = capsys.readouterr()
    assert all(text in err for text in ("bits per weight", "8,192 parameters", "18 examples", "step 5/5", "tokens/s"))
    assert (out.count("tuned:"), "qlora-kit chat" in out, "\r" in err) == (2, True, False)
    assert (tmp_path / "run/loss.png").read_bytes().startswith(b"\x89PNG")
    resolved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert resolved["quantization"]["type"] == "nf4"
    assert main(["train", str(tmp_path / "run/config.yaml")]) == 0
    assert "is finished" in capsys.readouterr().err


def test_a_target_that_matches_nothing_is_refused(config):
    with pytest.raises(UserError, match=r"no layer named 'gate'.*gate_proj"):
        qlora_kit.train(config, "lora.target_modules=q_proj,gate")


def test_a_loaded_base_serves_many_runs_and_is_left_as_it_was(config, tmp_path, monkeypatch):
    base = qlora_kit.load(config["model"], quantization="nf4", dtype="float32")
    before = {name: tensor.clone() for name, tensor in base.model.state_dict().items()}
    expected, random_state = losses(qlora_kit.train(config)), torch.get_rng_state()
    tokens = [f"<t{n}>" for n in range(150)]  # more than the embeddings have room for
    qlora_kit.train(config, f"output_dir={tmp_path}/b", f"data.added_tokens={tokens}", "lora.r=2", base=base)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "qlora_kit.kernels.elementwise.Gated.backward", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        qlora_kit.train(config, f"output_dir={tmp_path}/c", base=base)
    assert losses(qlora_kit.train(config, f"output_dir={tmp_path}/d", base=base)) == expected
    assert base.model.state_dict().keys() == before.keys()
    assert all(torch.equal(tensor, before[name]) for name, tensor in base.model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(UserError, match="must be the config's model"):
        qlora_kit.train(config, f"output_dir={tmp_path}/e", "quantization.type=fp4", base=base)
