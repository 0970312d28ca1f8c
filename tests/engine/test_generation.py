"""Batched generation, against stock `generate` on one prompt at a time."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

import qlora_kit
from qlora_kit import backend
from qlora_kit.engine.generation import batching, plain
from qlora_kit.engine.generation.answers import Answer, Rule
from qlora_kit.engine.packed import PackedPath
from qlora_kit.kernels.cache import Cache

import sweep
import tiny


def loaded(family, name):
    return qlora_kit.load(family(name)[1], quantization="nf4", dtype="float32")


@pytest.fixture
def cramped(monkeypatch):
    """So few slots and rows that answers wait, move, and have their prompts in pieces."""
    monkeypatch.setattr(backend.Cpu, "answers_together", 4)
    monkeypatch.setattr(backend.Cpu, "slice_rows", 24)
    monkeypatch.setattr(batching, "WORTH_A_STEM", 30)
    monkeypatch.setattr(batching, "SHORT", 16)


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize("is_dense", [True, False])
def test_greedy_answers_equal_stocks(family, cramped, name, is_dense):
    engine = loaded(family, name).engine
    engine.budget.can_spare = lambda count: is_dense
    with mock.patch.object(plain, "write", wraps=plain.write) as fallback:
        sweep.compare_answers(engine, tiny.stock_tuned(*family(name)), seed=is_dense)
    assert fallback.called == (name in ("hybrid", "longrope"))


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_seeded_sample_does_not_depend_on_the_batch(family, name):
    engine, rule = loaded(family, name).engine, Rule([2], temperature=1)
    together, alone = ([Answer(e.ids.tolist(), 12, seed) for seed, e in enumerate(tiny.forest())] for _ in range(2))
    engine.generate(together, rule)
    for answer in alone:
        engine.generate([answer], rule)
    assert [answer.ids for answer in together] == [answer.ids for answer in alone]
    assert together[0].prompt == together[-2].prompt and together[0].ids != together[-2].ids


def test_samples_follow_the_softmax_at_their_temperature():
    logits, answers = torch.tensor([0.0, 1, 2, -1]), [Answer([], 1, seed) for seed in range(4000)]
    Rule([], temperature=2).extend(answers, logits.expand(len(answers), -1))
    counts = Counter(answer.ids[0] for answer in answers)
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.025)


def test_each_token_is_computed_once_and_finished_rows_make_room(family, monkeypatch):
    monkeypatch.setattr(backend.Cpu, "answers_together", 5)
    engine = loaded(family, "llama").engine
    answers = [Answer([7] * 100 + [10 + number], 40 if number == 0 else 3) for number in range(30)]
    with mock.patch.object(PackedPath, "next_logits", autospec=True, side_effect=PackedPath.next_logits) as passes:
        engine.generate(answers, Rule([]))
    assert sum(len(call.args[1]) for call in passes.call_args_list) == 100 + 40 + 29 * 3
    assert passes.call_count < 50  # six whole batches in turn would take 56


def test_the_cache_keeps_to_its_room_and_survives_running_out(family, monkeypatch, capsys):
    engine, sizes, at = loaded(family, "llama").engine, [], Cache.at
    prompts = np.random.default_rng(0).integers(4, 300, (40, 200)).tolist()
    expected, answers = ([Answer(prompt, 20) for prompt in prompts] for _ in range(2))
    engine.generate(expected, Rule([2]))

    def measured(cache, *arguments):
        tensor = at(cache, *arguments)
        sizes.append(sum(stored.nbytes for stored in cache.stored))
        if len(sizes) == 100:
            raise torch.OutOfMemoryError
        return tensor

    monkeypatch.setattr(Cache, "at", measured)
    engine.planner.set_room(2**21)
    engine.generate(answers, Rule([2]))
    assert [answer.ids for answer in answers] == [answer.ids for answer in expected]
    assert 2**19 < max(sizes) <= 2**20 and max(sizes[100:]) <= 2**19
    assert "Out of memory while generating" in capsys.readouterr().err


def test_a_model_that_takes_padding_in_goes_one_at_a_time(family):
    model = loaded(family, "hybrid")
    assert plain.ignores_padding(model.model, torch.float32)
    model.model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"attention_mask": None}), with_kwargs=True
    )
    assert not plain.ignores_padding(model.model, torch.float32)
