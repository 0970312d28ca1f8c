"""From a base model's name to its files and their format."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qlora_kit.errors import UserError
from qlora_kit.hub import Repo, find_repo
from qlora_kit.weights.formats import Bnb4bit, CompressedTensors, Format, Mxfp4, PlainFP8, unreadable
from qlora_kit.weights.other_formats import Awq, Gptq, ModelOpt

GGUF_FILE = "model.gguf"  # in the folder that an export is


@dataclass(frozen=True)
class GgufRepo(Repo):
    """Its name is the file's. What other models have beside their weights is made from that, in the cache."""

    description: str = ""

    def file(self, name: str) -> Path | None:
        return Repo(self.description).file(name)

    def load(self, auto_class: Any, **options: Any) -> Any:
        return Repo(self.description).load(auto_class, **options)


def find_weights(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Repo:
    """Like `find_repo`, and also for a GGUF file, or the folder that its export is."""
    path = Path(name).expanduser()
    if (path / GGUF_FILE).is_file() and not (path / "config.json").exists():
        path = path / GGUF_FILE
    if path.suffix != ".gguf" or path.is_dir():
        return find_repo(name, revision, trust_remote_code)
    if not path.is_file():
        raise UserError(f"There is no file at '{name}'. For one on the hub, run `hf download REPO FILE` first.")
    need_gguf()
    from qlora_kit.weights.gguf.description import describe

    return GgufRepo(str(path.absolute()), description=str(describe(path)))


def need_gguf() -> None:
    if not find_spec("gguf"):
        raise UserError("GGUF needs one more package: pip install gguf")


def find_format(repo: Repo) -> Format:
    """From the config alone, so that a format we can't read is refused before its weights download."""
    if isinstance(repo, GgufRepo):
        from qlora_kit.weights.gguf.reader import Gguf

        return Gguf(repo)
    config = repo.json("config.json")
    settings = config.get("quantization_config") or config.get("compression_config") or {}
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "unnamed")
    if method in ("modelopt", "unnamed") and (own := repo.json("hf_quant_config.json")):
        return ModelOpt(own.get("quantization", own))
    if not settings:
        return Format()
    if method == "bitsandbytes" and not settings.get("load_in_4bit"):
        raise unreadable("bitsandbytes 8-bit")
    if method == "mxfp4":
        return Mxfp4()
    formats = {"bitsandbytes": Bnb4bit, "compressed-tensors": CompressedTensors, "fp8": PlainFP8}
    formats |= {"awq": Awq, "gptq": Gptq, "modelopt": ModelOpt}
    if method not in formats:
        raise unreadable(f"'{method}'")
    return formats[method](settings)
