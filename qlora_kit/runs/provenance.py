"""What a trained model's folder says of its origin, in `qlora_kit.json`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from transformers import GenerationConfig

from qlora_kit.config import Data, NamedColumns, Quantization
from qlora_kit.console import say
from qlora_kit.data.chat import ChatFormat
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo, find_repo
from qlora_kit.runs.card import model_card
from qlora_kit.weights.base import Base

FORMAT = 1
FILE = "qlora_kit.json"


class Provenance(BaseModel):
    format: int = FORMAT
    base: str
    revision: str | None
    fingerprint: str
    quantization: Quantization
    system: str | None
    columns: NamedColumns
    source_columns: list[NamedColumns] = []  # of the sources that have their own
    ignore: list[str] = []
    step: int | None

    @staticmethod
    def of(base: Base, data: Data | None = None, step: int | None = None) -> "Provenance":
        return Provenance(
            base=base.repo.name,
            revision=base.repo.revision,
            fingerprint=base.fingerprint,
            quantization=base.quantization,
            system=data.system if data else None,
            columns=data.columns if data else {},
            source_columns=[source.columns for source in data.train if source.columns] if data else [],
            ignore=data.ignore if data else [],
            step=step,
        )

    @staticmethod
    def read(repo: Repo) -> "Provenance | None":
        values = repo.json(FILE)
        check_format(values, repo.name)
        try:
            return Provenance.model_validate(values) if values else None
        except ValidationError as error:
            raise UserError(f"{repo.name}/{FILE} is damaged: {error}") from None

    def write(self, folder: Path, chat: ChatFormat, generation: dict[str, Any], library: str, usage: str) -> None:
        """All that goes beside the weights. `generation` is the base's generation_config.json."""
        (folder / FILE).write_text(self.model_dump_json(indent=2), "utf-8")
        chat.tokenizer.save_pretrained(folder)
        defaults = {key: value for key, value in generation.items() if not key.startswith("_")}
        (folder / "generation_config.json").write_text(
            GenerationConfig(**defaults | {"eos_token_id": chat.stop_ids}).to_json_string(), "utf-8"
        )
        (folder / "README.md").write_text(
            model_card(self.base, self.quantization, self.step, self.system, library, usage), "utf-8"
        )


def check_format(values: dict[str, Any], where: object) -> None:
    if values.get("format", FORMAT) > FORMAT:
        raise UserError(f"{where} has format {values['format']}, from a newer qlora-kit. Upgrade to open it.")


def find_adapter(name: str, trust_remote_code: bool = False) -> Repo:
    """Like `find_repo`, but a run folder stands for its adapter."""
    folder = Path(name).expanduser()
    if name.endswith(".gguf") or (folder / "model.gguf").is_file():
        raise UserError(f"{name} is a GGUF export, which llama.cpp and Ollama run. Name the run that it came from.")
    if (folder / "run.json").is_file():
        if not (folder / "adapter").is_dir():
            raise UserError(f"The run in {name} has no adapter yet. Run its training command again to finish it.")
        if not Repo(str(folder.resolve())).json("run.json").get("finished"):
            say(f"The run in {name} is not finished. This is its adapter from when it was last stopped.")
        name = str(folder / "adapter")
    return find_repo(name, None, trust_remote_code)
