"""DPO, KTO and ORPO, against TRL's trainers on stock transformers and PEFT."""

import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from datasets import Dataset

import qlora_kit
from qlora_kit import UserError
from qlora_kit.engine.engine import Engine
from qlora_kit.packing import Example
from qlora_kit.training.loop import Loop
from qlora_kit.training.objectives import Dpo, groups_for

import tiny
from driving import adapter_bytes, interrupted, losses, squeezed, weights

OBJECTIVES = ("dpo", "kto", "orpo")
# Without a newline after the last token, which TRL would learn too.
TEMPLATE = tiny.CHATML.replace("<|im_end|>\\n", "<|im_end|>")


def with_data(config, objective, count=22, **train):
    config["data"]["train"] = tiny.preferences(count, labelled=objective == "kto")
    config["train"] |= {"objective": objective, **train}
    return config


def trl_trainer(objective, model, tokenizer, rows, folder):
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    kinds = {"dpo": (DPOConfig, DPOTrainer), "kto": (KTOConfig, KTOTrainer), "orpo": (ORPOConfig, ORPOTrainer)}
    settings, trainer = kinds[objective]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    chats = [{k: [{"role": roles[k], "content": v}] if k in roles else v for k, v in row.items()} for row in rows]
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    arguments = settings(str(folder), beta=0.3, **plain)
    arguments.per_device_train_batch_size = arguments.per_device_eval_batch_size = len(rows)
    data = Dataset.from_list(chats)  # KTO shuffles its training rows, and leaves those for validation in order
    return trainer(model, args=arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("continues", [False, True])
def test_loss_and_gradients_equal_trls(config, tmp_path, monkeypatch, objective, continues):
    """In the second step, when the model has left its reference behind."""
    tokenizer = tiny.make_tokenizer(TEMPLATE)
    tokenizer.bos_token = None  # TRL's ORPO would add one that the template doesn't have
    config["model"] = tiny.make_model(tmp_path / "model", tokenizer=tokenizer)
    with_data(config, objective, 6, batch_size=6, max_steps=2, beta=0.3, shuffle=False, save_every=1)
    config["train"] |= {"max_grad_norm": None, "learning_rate": 1e-3}
    if objective == "kto":  # mostly good answers, so that the baseline rises
        config["data"]["train"] = [row | {"label": place != 2} for place, row in enumerate(config["data"]["train"])]
    if continues:
        config["lora"]["init_from"] = tiny.random_adapter(config["model"], tmp_path / "start")
    seen, take_step = [], Loop._take_step

    def noted(loop, groups, rate):
        result = take_step(loop, groups, rate)
        named = loop.engine.model.named_parameters()
        seen.append({name: p.grad.clone() for name, p in named if p.requires_grad})
        return result

    monkeypatch.setattr(Loop, "_take_step", noted)
    run = qlora_kit.train(config)

    after_one_step = run.path / "checkpoints/step-1"
    stock = tiny.stock_tuned(config["model"], tmp_path / "start" if continues else after_one_step)
    start = {
        n.replace(".default.", ".ref."): p.detach() * continues for n, p in stock.named_parameters() if "lora" in n
    }
    trainer = trl_trainer(objective, stock, tokenizer, config["data"]["train"], tmp_path)
    values = start | dict(tiny.stock_tuned(config["model"], after_one_step).named_parameters())
    for name, parameter in stock.named_parameters():  # TRL has copied the adapter as `ref`, and rounded both
        if "lora" in name:
            parameter.data = values[name].detach()
    loss = trainer.compute_loss(stock, trainer.data_collator(list(trainer.eval_dataset)))
    loss.backward()
    assert losses(run)[1] == pytest.approx(loss.item(), rel=1e-4)
    assert tiny.worst_error(seen[1], tiny.gradients(stock)) < 1e-4
    if objective == "orpo":
        assert losses(run)[1] < losses(run)[0]
    else:
        assert losses(run)[0] == pytest.approx(math.log(2) if objective == "dpo" else 0.5, abs=1e-5)
        logged = trainer._metrics["eval"]
        assert run.metrics[1]["margin"] == pytest.approx(logged["rewards/margins"][0], rel=1e-3)
    if objective == "kto":
        assert logged["kl"][0] > 0.01  # or the baseline would not have been tested
    if objective == "dpo":
        assert run.metrics[1]["accuracy"] == pytest.approx(logged["rewards/accuracies"][0])


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_memory_and_resuming_change_nothing(config, tmp_path, monkeypatch, objective):
    with_data(config, objective, 14, epochs=2, batch_size=5)["data"]["eval"] = 0.2
    expected = qlora_kit.train(config, f"output_dir={tmp_path}/whole")
    assert {"margin", "accuracy", "eval_margin", "eval_accuracy"} <= expected.metrics[-1].keys()
    with squeezed(monkeypatch, *[20, 25, 30] if objective == "kto" else [60, 70, 80], 200) as passes:
        tight = qlora_kit.train(config, f"output_dir={tmp_path}/tight")
    assert len(passes) > len(losses(tight)) and any(recomputation.is_lean for _, recomputation in passes)
    assert losses(tight) == pytest.approx(losses(expected), rel=1e-4)
    assert tiny.overall_error(weights(tight), weights(expected)) < 1e-4
    interrupted(config, 4)
    assert adapter_bytes(qlora_kit.train(config).path) == adapter_bytes(expected.path)


@pytest.mark.parametrize(("objective", "passes"), [("dpo", 1), ("orpo", 0), ("kto", 5)])
def test_only_what_the_loss_needs_is_scored(config, objective, passes):
    """In the order of the file, KTO's mismatched answers come again too. Only the tuned model must score them anew."""
    with_data(config, objective, 8, epochs=4, shuffle=False)
    with mock.patch.object(Engine, "logprobs", autospec=True, side_effect=Engine.logprobs) as scored:
        qlora_kit.train(config)
    assert scored.call_count == 2 * passes


def test_dpo_starts_at_ln_2_in_bfloat16(config, family):
    with_data(config, "auto", max_steps=1)
    run = qlora_kit.train(config, "quantization.compute_dtype=bfloat16", f"lora.init_from={family('llama')[1]}")
    assert losses(run) == pytest.approx([math.log(2)], abs=1e-5)


def test_an_answer_in_several_sequences_counts_once():
    items = [
        [Example(e.ids, e.learned, is_preferred=side) for e, side in zip(tiny.forest(count=3), sides, strict=False)]
        for sides in ([True, True, False], [True, False])
    ]
    reference = mock.Mock(logprobs=lambda groups: np.array([-1.0, -2, -3, -4, -5]))
    dpo = Dpo(0.5, reference)
    terms = np.pad(dpo.terms(groups_for("dpo", items)), ((0, 2), (0, 0)))
    got = dpo.add_up(torch.tensor([-2.0, -1, -7, -6, -5, 0, 0]), torch.tensor(terms))
    assert got.tolist() == pytest.approx([math.log1p(math.exp(-2)) + math.log1p(math.exp(1)), 2 - 1, 1])


def test_a_reference_that_has_changed_is_refused(config, tmp_path):
    with_data(config, "dpo")["lora"]["init_from"] = tiny.random_adapter(config["model"], tmp_path / "start")
    interrupted(config, 2)
    other = qlora_kit.train(config, f"output_dir={tmp_path}/other", "train.max_steps=1")
    Path(tmp_path, "start/adapter_model.safetensors").write_bytes(adapter_bytes(other.path))
    with pytest.raises(UserError, match="the reference, which is the adapter in lora"):
        qlora_kit.train(config)


def test_eval_ranks_the_answers(config, tmp_path):
    run = qlora_kit.train(with_data(config, "auto", 8, epochs=8))
    rows = config["data"]["train"]
    evaluation = qlora_kit.eval(run, [tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)], dtype="float32")
    stock, sums = tiny.stock_tuned(config["model"], run.path / "adapter"), []
    for example in tiny.examples_of(qlora_kit.inspect(config)):
        sums.append(-tiny.stock_loss(stock, [example], backward=False) * example.learned.sum())
    margins, means = (
        np.subtract(sums[::2], sums[1::2]),
        np.divide(sums, [e.learned.sum() for e in tiny.examples_of(qlora_kit.inspect(config))]),
    )
    assert evaluation.results["pairs"]["margin"] == pytest.approx(margins.mean(), rel=1e-4)
    assert evaluation.results["pairs"]["acc"] == (margins > 0).mean() > evaluation.to_json()["base"]["pairs"]["acc"]

    labelled = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in rows
        for side in ("chosen", "rejected")
    ]
    results = qlora_kit.eval(run, [tiny.write_jsonl(tmp_path / "labels.jsonl", labelled)], dtype="float32").results
    assert results["labels"]["acc"] == pytest.approx((means[::2, None] > means[1::2]).mean())


def test_samples_of_a_continued_run_start_from_its_reference(config, family):
    with_data(config, "dpo", max_steps=3, samples=2, learning_rate=0.02)
    config["lora"]["init_from"] = family("llama")[1]
    run = qlora_kit.train(config)
    unmoved = qlora_kit.train(config, "train.learning_rate=1e-12", restart=True)
    assert [before for _, before, _ in run.samples] == [tuned for _, _, tuned in unmoved.samples]
    assert all(before != tuned for _, before, tuned in run.samples)
    assert "\nbefore: " in str(run)
