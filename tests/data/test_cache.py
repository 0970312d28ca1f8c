"""The cache never gives other tokens than the file does."""

import errno
from pathlib import Path

import pytest

from qlora_kit import UserError
from qlora_kit.data import preparation, store

ROW = '{"prompt": "red", "completion": "%s"}\n'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/qlora-kit"


def flipped(content):
    place = len(content) // 2
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize("damage", [flipped, lambda content: content[:-9], lambda content: b""])
@pytest.mark.parametrize("kind", ["arrow", "json"])
def test_a_damaged_file_is_made_again(marked, cache, capsys, kind, damage):
    expected = marked("a.jsonl", ROW % "yes" * 50)
    (path,) = cache.glob(f"*.{kind}")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert marked("a.jsonl") == expected
    assert path.read_bytes() == whole and "damaged" in capsys.readouterr().err


def test_a_file_that_is_edited_while_it_is_read_leaves_nothing_behind(marked, cache, tmp_path, monkeypatch):
    batches = preparation.Preparation.batches

    def after_an_edit(self):
        Path(self.part.name).write_text(ROW % "yet")
        return batches(self)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while it was being read"):
        patch.setattr(preparation.Preparation, "batches", after_an_edit)
        marked("a.jsonl", ROW % "yes")
    assert not list(cache.iterdir())
    assert marked("a.jsonl", ROW % "yes") == ["U:red¶A:⟦yes¶⟧"]


def test_a_full_disk(marked, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"qlora-kit.*No space left"):
        patch.setattr(store.pa.ipc.RecordBatchFileWriter, "write_batch", full)
        marked("a.jsonl", ROW % "yes")
    assert not list(cache.iterdir())
