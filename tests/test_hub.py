import json
import shutil

import pytest

import qlora_kit
from qlora_kit import UserError
from qlora_kit.hub import Repo


def test_no_repository_code_runs_unless_allowed(config, tmp_path):
    folder = shutil.copytree(config["model"], tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="trust_remote_code"):
        qlora_kit.train(config, f"model={folder}")
    assert not (tmp_path / "ran").exists()


def test_a_gated_or_missing_model_is_explained(config, monkeypatch):
    from huggingface_hub import errors

    with pytest.raises(UserError, match="no model folder"):
        qlora_kit.train(config, "model=./nowhere")
    for kind, message in ((errors.GatedRepoError, "gated"), (errors.RepositoryNotFoundError, "no such model")):

        def refuse(*args, kind=kind, **options):
            raise OSError from kind.__new__(kind)

        monkeypatch.setattr("qlora_kit.hub.cached_file", refuse)
        with pytest.raises(UserError, match=message):
            qlora_kit.train(config, "model=some/model")


def test_missing_shards_download_together(monkeypatch):
    asked = []
    monkeypatch.setattr("qlora_kit.hub.try_to_load_from_cache", lambda _, name, revision: name == "b" and "cached")
    monkeypatch.setattr("qlora_kit.hub.snapshot_download", lambda name, **options: asked.append((name, options)))
    Repo("some/model", "abc").download(["a", "b", "c"])
    assert asked == [("some/model", {"revision": "abc", "allow_patterns": ["a", "c"]})]
