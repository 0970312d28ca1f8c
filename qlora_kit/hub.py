"""A model's name made definite: one folder, or one commit on the hub, from which every file is then read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download, try_to_load_from_cache
from transformers.utils import cached_file

from qlora_kit.errors import UserError


@dataclass(frozen=True)
class Repo:
    name: str  # a hub id, or an absolute path
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def load(self, auto_class: Any, **options: Any) -> Any:
        with _explained(self.name):
            return auto_class.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )

    def file(self, name: str) -> Path | None:
        with _explained(self.name):
            path = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def download(self, names: list[str]) -> None:
        """Several files at once, for `file` to find."""
        if self.is_local:
            return
        missing = [name for name in names if not try_to_load_from_cache(self.name, name, revision=self.revision)]
        if len(missing) > 1:
            with _explained(self.name):
                snapshot_download(self.name, revision=self.revision, allow_patterns=missing)

    def json(self, name: str) -> dict[str, Any]:
        """The file's content, which is empty if there is no such file."""
        path = self.file(name)
        with _explained(self.name):
            return json.loads(path.read_bytes()) if path else {}


def find_repo(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Repo:
    path = Path(name).expanduser()
    if path.is_dir():
        repo = Repo(str(path.resolve()), None, trust_remote_code)
    elif path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"There is no model folder at '{name}'.")
    else:
        repo = Repo(name, revision, trust_remote_code)
    config = repo.file("config.json") or repo.file("adapter_config.json")
    if config is None:
        raise UserError(f"'{name}' has no config.json, so it is not a transformers model.")
    return repo if repo.is_local else Repo(name, config.parent.name, trust_remote_code)  # the cache's snapshots/COMMIT


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, hub_errors.StrictDataclassError) as error:
        cause = error.__cause__
        if isinstance(cause, hub_errors.GatedRepoError):
            reason = f"it is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        elif isinstance(cause, hub_errors.RepositoryNotFoundError):
            reason = "there is no such folder, and no such model on the hub. If it is private, run `hf auth login`."
        elif "trust_remote_code" in str(error):
            reason = "it needs to run code from its repository. If you trust that code, set trust_remote_code=true."
        else:
            reason = str(error)
        raise UserError(f"Can't load '{name}': {reason}") from None
