"""`qlora-kit export`: check the destination, write beside it, read it back, and only then give it its name."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from qlora_kit import atomic
from qlora_kit.console import counted, say, size
from qlora_kit.data.corpus import Corpus
from qlora_kit.errors import UserError
from qlora_kit.evaluation.reading import HowToRead
from qlora_kit.exporting.check import divergence_layer_by_layer, divergence_on_rows, fits_beside_its_export
from qlora_kit.exporting.low_bit import calibrate_gguf, write_compressed
from qlora_kit.exporting.merge import Merged, adapted_skeleton
from qlora_kit.exporting.modelfile import modelfile
from qlora_kit.exporting.rows import Rows, find_rows
from qlora_kit.exporting.standard import write_adapter, write_standard
from qlora_kit.models import ModelSource
from qlora_kit.process.heap import heap_held_to
from qlora_kit.runs.handover import without_paths, write_beside_weights
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.finding import GGUF_FILE, need_gguf
from qlora_kit.weights.shards import SHARD_BYTES

MOST_DIVERGENCE = {16: 0.02, 8: 0.25, 4: 1.5}  # by bits: the KL past which an export is broken, not merely rounded
SPARE_BYTES = 64  # that the heap may keep for each weight of the largest matrix: sixteen float32 copies


@dataclass
class Export:
    path: Path
    bytes: int
    kl: float | None  # from the trained model; None if it was not read back
    is_adapter: bool = False
    held_out: int = 0  # the rows that `kl` is on, if they are the user's

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        if self.is_adapter:
            return f"Wrote {self.path}: {size(self.bytes)}. To publish it:\n  hf upload YOUR_NAME/MODEL {self.path}"
        check = "It was not read back."
        if self.kl is not None:
            rows = f", on {counted(self.held_out, 'held-out row')}" if self.held_out else ""
            check = f"Read back, its KL from the trained model is {self.kl:.2g}{rows}."
        return f"Wrote {self.path}: {size(self.bytes)}. {check}"


@dataclass
class Recipe:
    """What the user has asked for."""

    format: str
    gguf_type: str
    onto_original: bool
    check: bool
    data: str | None  # to calibrate on, if not the run's own
    how: HowToRead

    @property
    def bits(self) -> int:
        """Of a weight. All that is below 8 counts as 4."""
        kind = self.gguf_type if self.format == "gguf" else self.format
        return {"adapter": 16, "merged": 16, "BF16": 16, "fp8": 8, "Q8_0": 8}.get(kind, 4)

    @property
    def most_divergence(self) -> float:
        """A merge onto the original is as far from the trained model as 4 bits are."""
        return MOST_DIVERGENCE[4 if self.onto_original else self.bits]


def export(model: ModelSource, destination: Path, recipe: Recipe) -> Export:
    if not model.adapter:
        raise UserError(f"'{model.base.repo.name}' has no adapter to merge. Export a run or an adapter folder.")
    if recipe.format == "gguf":
        need_gguf()
    if recipe.data and recipe.bits >= 8:
        raise UserError("--data is for calibrating an export below 8 bits: int4, nvfp4, or GGUF in Q4_0 or a K-quant.")
    is_file = recipe.format == "gguf" and destination.suffix == ".gguf"
    beside = destination.with_suffix(".Modelfile") if is_file else None
    _check_destination(model, destination, beside)
    provenance = without_paths(model.provenance or Provenance.of(model.base, system=model.system, needs_repairs=False))
    if recipe.format != "adapter":
        return _export_merged(model, destination, beside, recipe, provenance)
    adapted_skeleton(model)  # one that doesn't fit its base is refused
    with atomic.staged(destination.resolve()) as stage:
        stage.mkdir()
        write_adapter(stage, model.base, model.adapter, provenance)
        write_beside_weights(stage, model.base, model.chat, provenance)
    return Export(destination, _bytes_in(destination), None, is_adapter=True)


def _export_merged(
    model: ModelSource, destination: Path, beside: Path | None, recipe: Recipe, provenance: Provenance
) -> Export:
    """`beside` is the Modelfile of a GGUF export that is one file."""
    is_gguf, is_file = recipe.format == "gguf", beside is not None
    for_ollama = modelfile(model.chat, model.system, destination.name if is_file else GGUF_FILE) if is_gguf else ""

    with atomic.staged(destination.resolve()) as stage, TemporaryDirectory(dir=stage.parent) as scratch, _room(model):
        rows = find_rows(model, recipe.data, recipe.how) if recipe.bits < 8 else None
        is_read_again = recipe.check or (is_gguf and bool(rows))
        merged = Merged(model, recipe.onto_original, Path(scratch) if is_read_again else None)
        weights = stage
        if not is_file:
            stage.mkdir()
        if is_gguf and not is_file:
            weights = stage / GGUF_FILE
            (stage / "Modelfile").write_text(for_ollama, "utf-8")
        _write_weights(weights, model, merged, recipe, provenance, rows)
        held_out = rows.held_out if rows and fits_beside_its_export(model) else None
        kl = _read_back(weights, model, merged, held_out, recipe.most_divergence) if recipe.check else None
        _check_destination(model, destination, beside)  # again, since minutes may have passed
    if beside:
        atomic.write_text(beside, for_ollama)
    return Export(destination, _bytes_in(destination), kl, held_out=len(held_out or ()))


def _write_weights(
    path: Path, model: ModelSource, merged: Merged, recipe: Recipe, provenance: Provenance, rows: Rows | None
) -> None:
    """With the tokenizer and the template, which a GGUF file has inside it."""
    if recipe.format == "gguf":
        from qlora_kit.exporting.gguf_file import write_gguf

        write_gguf(path, model, merged, provenance, recipe.gguf_type)
        if rows:
            calibrate_gguf(path, model, merged, rows)
        return
    if recipe.bits < 8:
        write_compressed(path, model, merged, recipe.format, rows)
    else:
        write_standard(path, model, merged, fp8=recipe.format == "fp8")
    write_beside_weights(path, model.base, model.chat, provenance)


def _read_back(path: Path, model: ModelSource, merged: Merged, held_out: Corpus | None, most: float) -> float:
    say("Reading it back.")
    kl = divergence_on_rows(model, path, held_out) if held_out else divergence_layer_by_layer(model, path, merged)
    if not kl < most:
        raise UserError(f"The export's KL from the trained model is {kl:.3g}. That is broken, so it was not kept.")
    return kl


def _room(model: ModelSource) -> AbstractContextManager[None]:
    """For one matrix's temporaries. Handing them back after each would take as long as the work on them."""
    widest = max((layer.weight.numel() for layer in model.base.linears.values()), default=0)
    ceiling = model.base.backend.used_memory() + 2 * SHARD_BYTES + SPARE_BYTES * widest
    return heap_held_to(lambda: ceiling)


def _bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def _check_destination(model: ModelSource, destination: Path, beside: Path | None) -> None:
    target = destination.resolve()
    for source in (model.base.repo.name, model.run or (model.adapter and model.adapter.name)):
        if source and Path(source).is_dir() and target.is_relative_to(Path(source).resolve()):
            raise UserError(f"{destination} lies inside {source}, which the export reads. Choose a place outside it.")
    is_free = not target.exists() or (not beside and target.is_dir() and not any(target.iterdir()))
    if not is_free or (beside and beside.exists()):
        raise UserError(
            f"{beside if is_free else destination} already exists, and nothing is overwritten. Choose a new name."
        )
