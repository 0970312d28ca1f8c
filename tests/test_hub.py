import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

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


COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(family, tmp_path, monkeypatch):
    """A hub on loopback that serves a tiny model. `failures` gives a status and an error code, by file name or *."""
    files, failures = Path(family("llama")[0]), {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = files / self.path.rpartition("/")[2]
            usual = (200, "") if path.is_file() else (404, "EntryNotFound")
            status, code = failures.get(path.name, failures.get("*", usual))
            body = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            headers = {
                "X-Error-Code": code,
                "X-Repo-Commit": COMMIT,
                "ETag": hashlib.sha1(body).hexdigest(),
                "Content-Length": len(body),
            }
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)  # between its retries
    server.failures = failures
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("file", "failure", "message"),
    [
        ("*", (403, "GatedRepo"), "is gated"),
        ("*", (403, ""), "refused access .HTTP 403"),
        ("*", (404, "RepoNotFound"), "no such model"),
        ("*", (500, ""), "HTTP 500"),
        ("generation_config.json", (500, ""), "HTTP 500"),
        ("chat_template.jinja", (503, ""), "HTTP 503"),
        ("model.safetensors", (403, "GatedRepo"), "is gated"),
    ],
)
def test_a_hubs_failure_is_not_taken_for_a_missing_file(config, hub, file, failure, message):
    hub.failures[file] = failure
    with pytest.raises(UserError, match=message):
        qlora_kit.train(config, "model=some/model")


def test_without_a_network(config, hub):
    with pytest.raises(UserError, match="no model folder"):
        qlora_kit.train(config, "model=./nowhere")
    run = qlora_kit.train(config, "model=some/model")
    hub.shutdown()
    hub.server_close()
    assert qlora_kit.load(run).base.repo.revision == COMMIT
    with pytest.raises(UserError, match=r"can't connect to http://127\.0\.0\.1"):
        qlora_kit.inspect(config, "model=other/model")


def test_a_folder_stands_in_for_a_hub_base_only_if_it_is_a_copy(config, hub, family):
    hub.failures["qlora_kit.json"] = (404, "")  # as a mirror answers
    run = qlora_kit.train(config, "model=some/model")
    assert qlora_kit.load(run, base=config["model"]).adapted
    with pytest.raises(UserError, match="is not the model"):
        qlora_kit.load(run, base=family("granite")[0])


def test_missing_shards_download_together(monkeypatch):
    asked = []
    monkeypatch.setattr("qlora_kit.hub.try_to_load_from_cache", lambda _, name, revision: name == "b" and "cached")
    monkeypatch.setattr("qlora_kit.hub.snapshot_download", lambda name, **options: asked.append((name, options)))
    Repo("some/model", "abc").download(["a", "b", "c"])
    assert asked == [("some/model", {"revision": "abc", "allow_patterns": ["a", "c"]})]
