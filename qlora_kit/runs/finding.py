"""From what a user names to the folder that holds the model: a run stands for its adapter."""

import shutil
from pathlib import Path

from safetensors.torch import save_file

from qlora_kit import atomic
from qlora_kit.adapters.attaching import WEIGHTS, read_weights
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo, in_cache
from qlora_kit.runs.checkpoints import STATE, Damaged, checkpoints, read_checkpoint
from qlora_kit.runs.identity import read_info
from qlora_kit.runs.provenance import FILE, Provenance
from qlora_kit.weights.finding import find_weights

FORMAT_1_ALIGN = 256  # elements, to a multiple of which each adapter is padded in the flat weights


def find_model(name: str, trust_remote_code: bool = False) -> tuple[Repo, Provenance | None]:
    """Like `find_weights`. If the kit wrote the folder, its files have been checked."""
    folder = Path(name).expanduser()
    if (folder / "run.json").is_file() or (folder / "adapter" / FILE).is_file():
        name = str(_adapter_of_run(folder))
    elif (folder / STATE).is_file() and not (folder / FILE).exists():
        name = str(_adapter_of_bare_checkpoint(folder.resolve()))
    repo = find_weights(name, None, trust_remote_code)
    provenance = Provenance.read(repo)
    if provenance:
        provenance.check_files(repo)
    return repo, provenance


def run_of(name: str) -> Path | None:
    """The run that a folder is, or is a checkpoint of."""
    folder = Path(name).expanduser()
    if (folder / STATE).is_file():
        folder = folder.resolve().parent.parent
    return folder if (folder / "run.json").is_file() else None


def _adapter_of_run(folder: Path) -> Path:
    if not (folder / "adapter").is_dir():
        latest = "".join(f", or name its checkpoint {path}" for path in checkpoints(folder / "checkpoints")[:1])
        raise UserError(f"The run in {folder} has no adapter yet. Run its training command again to finish it{latest}.")
    try:
        if not read_info(folder).finished:
            say(f"The run in {folder} is not finished. This is its adapter from when it last ended or was stopped.")
    except UserError as error:
        say(f"{error} Its adapter doesn't need that.")
    return folder / "adapter"


def _adapter_of_bare_checkpoint(checkpoint: Path) -> Path:
    """One of format 1 has only flat weights. They take the place of those in a copy of its run's adapter."""
    pattern = Repo(str(checkpoint.parent.parent / "adapter"))
    provenance = Provenance.read(pattern)
    if not provenance:
        raise UserError(f"{checkpoint} is of format 1, and opens only inside its run, once that has an adapter.")
    try:
        saved = read_checkpoint(checkpoint)
    except Damaged as error:
        raise UserError(f"The checkpoint {checkpoint} is damaged ({error}).") from None
    folder = in_cache(f"checkpoint-{saved.checksum}")
    if not folder.exists():
        weights, start = read_weights(pattern), 0
        for name in saved.layout:
            tensor = weights[f"base_model.model.{name.replace('.default', '')}"]
            tensor.copy_(saved.tensors["weights"][start : start + tensor.numel()].view_as(tensor))
            start += tensor.numel() + -tensor.numel() % FORMAT_1_ALIGN
        with atomic.staged(folder) as stage:
            shutil.copytree(pattern.name, stage)
            save_file(weights, stage / WEIGHTS, {"format": "pt"})
            provenance.model_copy(update={"step": saved.progress.step}).write(stage, with_checksums=False)
    return folder
