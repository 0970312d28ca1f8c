"""Two real processes over gloo on loopback."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch

import qlora_kit
from qlora_kit.training.run import Run

import kill_trial
import tiny
from driving import interrupted, losses, squeezed, weights


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def as_rank(rank, port, config, overrides, capacities):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    with squeezed(pytest.MonkeyPatch(), *capacities):
        qlora_kit.train(config, *overrides)
    patience = torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    assert patience.total_seconds() > 12 * 3600  # one may wait for another's download, or its data


def start_pair(config, *overrides, capacities=(999,) * 4):
    port = free_port()
    ranks = [
        kill_trial.processes().Process(target=as_rank, args=(n, port, config, overrides, capacities), daemon=True)
        for n in (0, 1)
    ]
    for process in ranks:
        process.start()
    return ranks


def finish(ranks):
    for process in ranks:
        process.join(120)
    return [process.exitcode for process in ranks]


def assert_same(run, expected):
    assert losses(run) == pytest.approx(losses(expected), rel=1e-4)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(expected.metrics[-1]["eval_loss"], rel=1e-4)
    assert tiny.overall_error(weights(run), weights(expected)) < 1e-4


@pytest.fixture
def expected(config, tmp_path):
    config["data"]["eval"] = tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.pairs(5, seed=7))
    config["train"] |= {"batch_size": 7, "epochs": 2}  # an epoch's last step has one example, for two processes
    config["lora"]["dropout"] = 0.1
    return qlora_kit.train(config, f"output_dir={tmp_path}/single")


@pytest.mark.parametrize(("sharded", "capacities"), [(False, (999,) * 4), (True, (999,) * 4), (True, (30, 35, 40, 60))])
def test_two_processes_give_the_single_process_result(config, tmp_path, expected, sharded, capacities):
    assert finish(start_pair(config, f"train.shard_base={sharded}", capacities=capacities)) == [0, 0]
    assert_same(Run(tmp_path / "run"), expected)


@pytest.mark.parametrize(("objective", "sharded"), [("dpo", True), ("kto", False), ("orpo", True)])
def test_preferences_on_two_processes(config, tmp_path, objective, sharded):
    config["data"] = {"train": tiny.preferences(14, labelled=objective == "kto"), "eval": 0.2}
    config["train"] |= {"objective": objective, "batch_size": 5}
    expected = qlora_kit.train(config, f"output_dir={tmp_path}/single")
    assert finish(start_pair(config, f"train.shard_base={sharded}", capacities=(60, 70, 80, 200))) == [0, 0]
    assert_same(Run(tmp_path / "run"), expected)


def test_sharded_experts(config, family, tmp_path):
    config |= {"model": family("moe")[0]}
    config["data"]["eval"] = config["data"]["train"]
    expected = qlora_kit.train(config, f"output_dir={tmp_path}/single")
    assert finish(start_pair(config, "train.shard_base=true", capacities=(30, 35, 40, 60))) == [0, 0]
    assert_same(Run(tmp_path / "run"), expected)


def test_a_run_saved_by_one_process_resumes_under_torchrun_with_half_the_weights(config, config_file, tmp_path):
    settings = [
        f"data.eval={config['data']['train']}",
        f"model={tiny.make_model(tmp_path / 'm', intermediate_size=8192)}",
    ]
    expected = qlora_kit.train(config, *settings, f"output_dir={tmp_path}/single")
    interrupted(config, 3, *settings)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [*launcher, "-m", "qlora_kit", "train", config_file, *settings, "train.shard_base=true"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode == 0, done.stderr
    assert "Resuming after step 3" in done.stderr
    assert_same(Run(tmp_path / "run"), expected)
    quantized, plain = (count / 2**20 for count in qlora_kit.inspect(config, *settings).setup.base.planned_bytes())
    assert float(re.search(r"([\d.]+) MiB a process", done.stderr)[1]) == pytest.approx(plain + quantized / 2, abs=0.08)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_process_dies_the_other_ends_and_the_run_resumes(config, tmp_path, expected, victim):
    ranks = start_pair(config, "train.save_every=1", f"train.shard_base={bool(victim)}")
    kill_trial.wait_for(ranks[victim], lambda: kill_trial.steps_logged(tmp_path / "run") >= 3)
    ranks[victim].kill()
    assert all(finish(ranks))
    assert_same(qlora_kit.train(config), expected)
