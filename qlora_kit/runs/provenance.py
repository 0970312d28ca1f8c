"""What a trained model's folder says of its origin, in `qlora_kit.json`, and whether that still holds."""

__lazy_modules__ = ["qlora_kit.adapters.attaching", "qlora_kit.weights.base"]

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from qlora_kit.adapters.attaching import WEIGHTS, read_weights
from qlora_kit.checksums import checksum
from qlora_kit.config import NamedColumns, Quantization
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.hub import PROVENANCE, Repo, find_repo
from qlora_kit.weights.base import Base

FORMAT = 2
FILE = PROVENANCE
TEMPLATE = "chat_template.jinja"
REPAIR = "Restore it from a copy. If it is a run's adapter, the run's training command makes it again."
ZEROS_IN_A_ROW = 32


class Provenance(BaseModel):
    """The defaults are what is assumed of a folder of format 1."""

    format: int = FORMAT
    base: str
    revision: str | None
    fingerprint: str
    sample: str | None = None
    quantization: Quantization
    plain_experts: bool = True  # they were not quantized
    codes: str | None = None  # the fingerprint of its calibrated base
    system: str | None = None
    tools: list[dict[str, Any]] | None = None  # if every conversation had the same
    has_conversations: bool = True  # or it has learned only plain text
    needs_repairs: bool = True  # of its template
    columns: NamedColumns = {}
    source_columns: list[NamedColumns] = []  # of the sources that have their own
    ignore: list[str] = []
    step: int | None = None
    checksums: dict[str, str] = {}  # of the files beside this one

    @staticmethod
    def of(base: Base, **training: Any) -> "Provenance":
        origin = {"base": base.repo.name, "revision": base.repo.revision, "fingerprint": base.fingerprint}
        stored: dict[str, Any] = {
            "sample": base.sample,
            "quantization": base.quantization,
            "plain_experts": base.plain_experts,
        }
        stored["codes"] = base.calibrated.fingerprint if base.calibrated else None
        return Provenance.model_validate(origin | stored | training)

    @staticmethod
    def read(repo: Repo) -> "Provenance | None":
        if not repo.file(FILE):
            return None
        values = repo.json(FILE)
        check_format(values, repo.name)
        try:
            return Provenance.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{repo.name}/{FILE} is damaged. {REPAIR}\n{error}") from None

    def write(self, folder: Path, with_checksums: bool) -> None:
        """After the other files."""
        files = sorted(filter(Path.is_file, folder.iterdir())) if with_checksums else []
        (folder / FILE).write_text(self.as_json({path.name: checksum(path) for path in files}), "utf-8")

    def as_json(self, checksums: dict[str, str]) -> str:
        return self.model_copy(update={"format": FORMAT, "checksums": checksums}).model_dump_json(indent=2)

    def is_of(self, base: Base) -> bool:
        if self.revision is None:  # it was a folder
            return base.content == self.fingerprint
        if base.repo.revision == self.fingerprint:
            return True
        return base.sample == (self.sample or base.stored_in(find_repo(self.base, self.revision)).sample)

    def check_files(self, repo: Repo) -> None:
        """Raises if the folder would not give the model that was trained."""
        template = repo.file(TEMPLATE)
        text = template.read_bytes() if template else b""
        found = checksum(template) if template else None
        looks_damaged = not text.strip() or b"\0" in text  # though a system prompt may hold a NUL
        if not template or (looks_damaged and self.checksums.get(TEMPLATE) != found):
            raise UserError(f"{TEMPLATE} of '{repo.name}' is missing, empty or damaged. {REPAIR}")
        if self.checksums.get(TEMPLATE, found) != found:
            say(f"{TEMPLATE} of '{repo.name}' has been changed since training. It is used as it is now.")
        for name in ("tokenizer_config.json", "tokenizer.json", "generation_config.json"):
            path = repo.file(name)
            if not (path and (self.checksums.get(name) == checksum(path) or repo.json(name))):
                raise UserError(f"{name} of '{repo.name}' is missing or empty. {REPAIR}")
        if (weights := repo.file(WEIGHTS)) and not self._are_whole(repo, weights):
            on_purpose = f" If you changed it on purpose, take `checksums` out of {FILE}." if self.checksums else ""
            raise UserError(f"{weights} is damaged: it is not what training wrote. {REPAIR}{on_purpose}")
        if not weights and not repo.file("config.json"):
            raise UserError(f"'{repo.name}' has lost its {WEIGHTS}. {REPAIR}")

    def _are_whole(self, repo: Repo, weights: Path) -> bool:
        if WEIGHTS in self.checksums:
            return checksum(weights) == self.checksums[WEIGHTS]
        try:  # Without a checksum, lost blocks still show: A starts as random numbers, and is never zero.
            matrices = [tensor for name, tensor in read_weights(repo).items() if ".lora_A." in name]
        except UserError:
            return False
        zeros = bytes(ZEROS_IN_A_ROW * 4)
        return not any(zeros in matrix.float().numpy().tobytes() for matrix in matrices)


def is_as_written(folder: Path, besides: tuple[str, ...] = ()) -> bool:
    """Whether deleting it would lose nothing that a user added or changed. `besides` are other files of ours."""
    try:
        provenance = Provenance.read(Repo(str(folder.resolve())))
        files = [path for path in folder.iterdir() if path.name not in (FILE, *besides)]
        return all(provenance and provenance.checksums.get(path.name) == checksum(path) for path in files)
    except (UserError, OSError):
        return False


def check_format(values: dict[str, Any], where: object) -> None:
    if isinstance(values.get("format"), int) and values["format"] > FORMAT:
        raise UserError(f"{where} has format {values['format']}, from a newer qlora-kit. Upgrade to open it.")
