"""Ways to drive the kit and to read what it made, which many tests share."""

import os
import signal
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qlora_kit
from qlora_kit import backend
from qlora_kit.engine import graphs
from qlora_kit.engine.engine import Engine
from qlora_kit.engine.memory.budget import Budget, TrainingBudget
from qlora_kit.engine.memory.planner import Planner
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.packing import build_pack, each_alone
from qlora_kit.training import optimizer
from qlora_kit.training.objectives import Supervised
from qlora_kit.training.tracking import Tracker

import tiny


def weights(run):
    return load_file(run.path / "adapter/adapter_model.safetensors")


def losses(run):
    return [line["loss"] for line in run.metrics]


def adapter_bytes(folder):
    return Path(folder, "adapter/adapter_model.safetensors").read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupted(config, step, *overrides, number=signal.SIGINT):
    log = Tracker.log

    def log_and_signal(self, figures):
        log(self, figures)
        if figures["step"] == step:
            os.kill(os.getpid(), number)

    with mock.patch.object(Tracker, "log", log_and_signal), pytest.raises(KeyboardInterrupt):
        qlora_kit.train(config, *overrides)


PATHS = dict.fromkeys(tiny.FAMILIES, "packed")


class Ample(Budget):
    needs_gradients = True

    def planner(self, footprint, packable):
        return Planner(footprint, 2**32, packable)


def engine_for(loaded, compiled=False):
    budget = Ample(loaded.base.backend)
    budget.repays_compiling = compiled
    engine = Engine(loaded.model, loaded.base, loaded.chat.tokenizer, budget)
    assert engine.paths
    return engine


def prepared(folder, dtype="float32", quantization="nf4", compiled=False):
    """An engine that is ready to train that adapter."""
    return engine_for(qlora_kit.load(folder, quantization=quantization, dtype=dtype), compiled)


def our_gradients(engine, examples, recomputing=None):
    """The mean loss, and each adapter's gradient."""
    with mock.patch.object(engine.planner, "recomputation", return_value=recomputing or Recomputation()):
        loss = engine.backward(each_alone(examples), Supervised(), torch.zeros(1))
    return loss.item(), tiny.gradients(engine.model)


@contextmanager
def squeezed(monkeypatch, *capacities):
    """A planner that holds so many rows with 0, 1 and 2 layers recomputed, and lean. Gives the passes made."""
    planner, passes, attempt = TrainingBudget.planner, [], Engine._attempt

    def small(self, *args):
        result = planner(self, *args)
        result.capacities, result.set_room = np.array(capacities), lambda room: None
        return result

    def noted(engine, pack, *rest):
        passes.append((len(pack), engine.planner.recomputation(pack.size)))
        return attempt(engine, pack, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingBudget, "planner", small)
        patch.setattr(backend.Cpu, "slice_rows", 16)
        patch.setattr(Engine, "_attempt", noted)
        yield passes


def with_graphs(engine, steps, record_on=None):
    """The losses and gradients of the steps, without graphs and then with them."""
    flat = optimizer.Optimizer(dict(engine.model.named_parameters()), "adamw", 0).gradient
    assert engine.planner
    engine.paths.fast.can_record, engine.budget = True, mock.Mock(TrainingBudget)
    groups = {build_pack(examples): each_alone(examples) for examples in steps}
    sizes = graphs.common_sizes(list(groups)[:record_on], repeats=10)
    for chosen in ({}, sizes):
        engine.budget.graph_sizes.return_value = {
            size: [(groups[p], p) for p in packs] for size, packs in chosen.items()
        }
        engine.record_graphs(Supervised(), flat)
        yield lambda: torch.cat(
            [torch.cat([engine.backward(step, Supervised(), flat), flat]) for step in groups.values()]
        )


def learned_runs(tokenizer, example):
    """(ids before, text) for each stretch of learned tokens."""
    runs, start = [], 0
    for is_learned, group in groupby(example["learned"]):
        end = start + len(list(group))
        if is_learned:
            runs.append((example["input_ids"][:start], tokenizer.decode(example["input_ids"][start:end])))
        start = end
    return runs
