"""With a stand-in for the graph itself. test_rehearsal.py captures real ones."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from qlora_kit.engine import graphs
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.kernels import varlen
from qlora_kit.packing import Example, Size, build_pack, each_alone
from qlora_kit.training.objectives import Supervised

import tiny
from driving import prepared, with_graphs


@pytest.mark.parametrize("recomputing", [Recomputation(), Recomputation(2, 2)], ids=str)
def test_a_pass_never_reads_a_value_back(family, recomputing):
    """Fake tensors have no values, so anything that would wait for the device raises."""
    engine = prepared(family("qwen3")[1], "bfloat16")
    examples = tiny.forest()
    assert engine.planner
    with (
        mock.patch.object(engine.planner, "recomputation", return_value=recomputing),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        assert engine.backward(each_alone(examples), Supervised(), torch.zeros(1)).shape == (1,)


def capture_by_running_again(compute, inputs, pool):
    """Like a real graph, it sees only the tensors that it was recorded with."""
    output = torch.empty(1)
    return output, lambda: output.copy_(compute(inputs))


def replayed(family, monkeypatch, name):
    """Whether each of some steps has a graph. Their results must be the same as without."""
    monkeypatch.setattr(graphs, "_capture", capture_by_running_again)
    monkeypatch.setattr(graphs, "_recording_stream", nullcontext)
    engine, steps = prepared(family(name)[1]), [tiny.forest(seed, count=3 + seed % 5) for seed in range(16)]
    assert tiny.error(*(run() for run in with_graphs(engine, steps, record_on=12))) < 1e-5
    return [any(graph.holds(build_pack(examples)) for graph in engine.graphs) for examples in steps]


@pytest.mark.parametrize("name", ["mistral", "gemma3", "gpt2"])
def test_graphs_replay_other_packs(family, monkeypatch, offer, name):
    offer(varlen.Flash())
    assert sum(replayed(family, monkeypatch, name)) >= 14


def test_a_graph_that_replays_wrongly_is_dropped_and_does_no_harm(family, monkeypatch, offer, capsys):
    offer(varlen.Flash())
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *_: None)  # so it goes on with the pack that it was recorded on
    assert not any(replayed(family, monkeypatch, "llama"))
    assert "Going on without CUDA graphs: its results differ" in capsys.readouterr().err


def test_tiles_are_never_recorded(family, monkeypatch, capsys):
    assert not any(replayed(family, monkeypatch, "llama"))
    assert "fits only its own pack" in capsys.readouterr().err


def test_graphs_go_to_the_commonest_sizes_and_not_the_first(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    lengths = [1000] * 2 + [700] * 3 + [100, 120] * 4 + [300] * 6
    packs = [build_pack([Example(np.ones(n + 1, np.int32), np.arange(n + 1) > 0)]) for n in lengths]
    assert list(graphs.common_sizes(packs, repeats=5)) == [Size(384, 384, 1, 384, 384), Size.of_one(128)]
    assert list(graphs.common_sizes(packs, repeats=1)) == [Size.of_one(128)]  # the other wouldn't repay its recording
