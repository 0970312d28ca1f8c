"""A model's name made definite: one folder, or one commit on the hub, from which every file is then read."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub import errors as hub_errors

from qlora_kit.errors import UserError

SHARD_INDEX = "model.safetensors.index.json"
PROVENANCE = "qlora_kit.json"  # A GGUF export has this file as a setting of the same name.
OFFLINE = "If all of it has been downloaded, HF_HUB_OFFLINE=1 does without the hub."


@dataclass(frozen=True)
class Repo:
    name: str  # a hub id, or an absolute path
    revision: str | None = None
    trust_remote_code: bool = False
    _absent: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def is_adapter(self) -> bool:
        """Some trainers leave the base's config.json beside one."""
        if not self.file("adapter_config.json"):
            return False
        return not (self.file("config.json") and any(map(self.file, ("model.safetensors", SHARD_INDEX))))

    def load(self, auto_class: Any, **options: Any) -> Any:
        with _explained(self.name):
            return auto_class.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )

    def file(self, name: str) -> Path | None:
        """None only if it is known not to exist. A failure to fetch it is an error."""
        if self.is_local:
            return Path(self.name, name) if Path(self.name, name).is_file() else None
        if name in self._absent:
            return None
        with _explained(self.name):
            is_commit = re.fullmatch("[0-9a-f]{40}", self.revision or "")  # a branch may have moved
            if is_commit and (known := try_to_load_from_cache(self.name, name, revision=self.revision)):
                return Path(known) if isinstance(known, str) else None
            try:
                return Path(hf_hub_download(self.name, name, revision=self.revision))
            except hub_errors.EntryNotFoundError as error:
                # A mirror may answer with a bare 404. And offline, the user has said that the cache is all there is.
                if _status(error) != 404 and _status(error.__cause__) != 404 and not constants.HF_HUB_OFFLINE:
                    raise
                self._absent.add(name)
                return None

    def download(self, names: list[str]) -> None:
        """Several files at once, for `file` to find."""
        if self.is_local:
            return
        missing = [name for name in names if not try_to_load_from_cache(self.name, name, revision=self.revision)]
        if len(missing) > 1 and not constants.HF_HUB_OFFLINE:
            with _explained(self.name):
                snapshot_download(self.name, revision=self.revision, allow_patterns=missing)

    def json(self, name: str) -> dict[str, Any]:
        """The file's content, which is empty if there is no such file."""
        path = self.file(name)
        try:
            values = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError) as error:
            raise UserError(f"Can't read {name} of '{self.name}'. Is it damaged? {error}") from None
        if not isinstance(values, dict):
            raise UserError(f"{name} of '{self.name}' is damaged: it holds no JSON object.")
        return values


def find_repo(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Repo:
    path = Path(name).expanduser()
    if path.is_dir():
        repo = Repo(str(path.resolve()), None, trust_remote_code)
    elif path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
        raise UserError(f"There is no model folder at '{name}'.")
    else:
        repo = Repo(name, revision, trust_remote_code)
    config = repo.file("config.json") or repo.file("adapter_config.json")
    if config is None and not repo.is_local and constants.HF_HUB_OFFLINE:
        raise UserError(f"'{name}' is no folder, and is not in the cache. HF_HUB_OFFLINE forbids downloading it.")
    if config is None:
        raise UserError(f"'{name}' has no config.json, so it is not a transformers model.")
    return repo if repo.is_local else Repo(name, config.parent.name, trust_remote_code)  # the cache's snapshots/COMMIT


def without_own_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A config's or a tokenizer's, less where transformers loaded them from."""
    kept = {key: value for key, value in settings.items() if not key.endswith(("_file", "name_or_path"))}
    return {key: without_own_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client lets its transport's errors through
        reason = _hub_failure(name, error)
        if not (reason or isinstance(error, OSError | ValueError | hub_errors.StrictDataclassError)):
            raise
        if not reason and "trust_remote_code" in str(error):
            reason = "it needs to run code from its repository. If you trust that code, set trust_remote_code=true."
        raise UserError(f"Can't load '{name}': {reason or error}") from None


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _hub_failure(name: str, error: BaseException | None) -> str | None:
    """The libraries wrap the real cause in errors that speak of a missing file."""
    while error:
        status = _status(error)
        if isinstance(error, hub_errors.GatedRepoError):
            return f"it is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        if isinstance(error, hub_errors.RepositoryNotFoundError):
            return "there is no such folder, and no such model on the hub. If it is private, run `hf auth login`."
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return "the hub has no such revision of it."
        if status in (401, 403):
            return (
                f"the hub refused access (HTTP {status}). If it is gated or private, check that your token may read "
                "it: `hf auth login`."
            )
        if status == 404:
            return None
        if status:
            return f"the hub answered with HTTP {status}. Try again later. {OFFLINE}"
        if type(error).__module__.startswith("httpx"):
            return (
                f"can't connect to {constants.ENDPOINT} ({error or type(error).__name__}). Check the network. {OFFLINE}"
            )
        error = error.__cause__
    return None


def in_cache(name: str) -> Path:
    """A place for what the kit can make again, in the Hugging Face assets cache."""
    return Path(constants.HF_ASSETS_CACHE, "qlora-kit", name)
