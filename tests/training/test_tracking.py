import sys
from unittest import mock

import pytest

import qlora_kit

from driving import interrupted, snapshot


@pytest.fixture
def wandb(monkeypatch):
    fake = mock.Mock(name="wandb")
    fake.setup().settings.mode = "online"
    monkeypatch.setitem(sys.modules, "wandb", fake)
    return fake


def test_wandb_continues_one_run_and_gets_the_tasks(config, wandb):
    settings = ["wandb.project=p", f"tasks={config['data']['train']}"]
    interrupted(config, 2, *settings)
    qlora_kit.train(config, *settings)
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and second["resume"] == "allow"
    logged = [call.args[0] for call in wandb.init().log.call_args_list]
    assert [line["step"] for line in logged] == [1, 2, 3, 4, 5, 6, 6] and "eval/train/acc" in logged[-1]


def test_wandb_without_a_login_or_failing_doesnt_stop_the_run(config, wandb, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "0123secret")
    wandb.login.return_value = False
    wandb.init.return_value.log.side_effect = RuntimeError("bad key 0123secret")
    assert len(qlora_kit.train(config, "wandb.project=p").metrics) == 6
    assert wandb.login.call_args.kwargs["prompt"] is False and wandb.init.call_args.kwargs["mode"] == "offline"
    err = capsys.readouterr().err
    assert "logs offline" in err and "W&B failed" in err and "0123secret" not in err


def test_real_wandb_offline_and_no_key_reaches_the_folder(config, monkeypatch, capsys):
    secrets = {"WANDB_API_KEY": "c0ffee" + "0" * 34, "HF_TOKEN": "hf_notARealToken"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    files = snapshot(qlora_kit.train(config, "wandb.project=p"))
    sys.modules["wandb"].teardown()
    assert any(path.suffix == ".wandb" and b"grad_norm" in content for path, content in files.items())
    everything = b"".join(files.values()) + "".join(capsys.readouterr()).encode()
    assert not any(secret.encode() in everything for secret in secrets.values())
