"""`qlora-kit export`: check the destination, write beside it, read it back, and only then give it its name."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from qlora_kit import atomic
from qlora_kit.console import counted, say, size
from qlora_kit.errors import UserError
from qlora_kit.evaluation.reading import HowToRead
from qlora_kit.exporting.check import divergence_layer_by_layer, divergence_on_rows, fits_beside_its_export
from qlora_kit.exporting.low_bit import calibrate_gguf, write_compressed
from qlora_kit.exporting.merge import Merged, adapted_skeleton
from qlora_kit.exporting.modelfile import modelfile
from qlora_kit.exporting.rows import find_rows
from qlora_kit.exporting.standard import write_adapter, write_standard
from qlora_kit.models import ModelSource
from qlora_kit.process.heap import heap_held_to
from qlora_kit.runs.handover import without_paths, write_beside_weights
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.finding import need_gguf
from qlora_kit.weights.shards import SHARD_BYTES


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


def export(
    model: ModelSource,
    destination: Path,
    format: str,
    gguf_type: str,
    onto_original: bool,
    check: bool,
    data: str | None,
    how: HowToRead,
) -> Export:
    if not model.adapter:
        raise UserError(f"'{model.base.repo.name}' has no adapter to merge. Export a run or an adapter folder.")
    if format == "gguf":
        need_gguf()
    is_low_bit = format in ("int4", "nvfp4") or (format == "gguf" and gguf_type not in ("BF16", "Q8_0"))
    if data and not is_low_bit:
        raise UserError("--data is for calibrating an export below 8 bits: int4, nvfp4, or GGUF in Q4_0 or a K-quant.")
    is_file = format == "gguf" and destination.suffix == ".gguf"
    beside = destination.with_suffix(".Modelfile") if is_file else None
    _check_destination(model, destination, beside)
    provenance = without_paths(model.provenance or Provenance.of(model.base, needs_repairs=False))
    if format == "adapter":
        adapted_skeleton(model)  # one that doesn't fit its base is refused
        with atomic.staged(destination.resolve()) as stage:
            stage.mkdir()
            write_adapter(stage, model.base, model.adapter, provenance)
            write_beside_weights(stage, model.base, model.chat, provenance)
        return Export(destination, _bytes_in(destination), None, is_adapter=True)

    with atomic.staged(destination.resolve()) as stage, TemporaryDirectory(dir=stage.parent) as scratch, _room(model):
        merged, kind = Merged(model, onto_original, Path(scratch)), gguf_type if format == "gguf" else format
        rows = find_rows(model, data, how) if is_low_bit else None
        if not is_file:
            stage.mkdir()
        weights = stage / "model.gguf" if format == "gguf" and not is_file else stage
        if format == "gguf":
            from qlora_kit.exporting.gguf_file import write_gguf

            for_ollama = modelfile(model.chat, model.system, destination.name if is_file else weights.name)
            write_gguf(weights, model, merged, provenance, gguf_type)
            if rows:
                calibrate_gguf(weights, model, merged, rows)
            if not is_file:
                (stage / "Modelfile").write_text(for_ollama, "utf-8")
        else:
            if is_low_bit:
                write_compressed(stage, model, merged, format, rows)
            else:
                write_standard(stage, model, merged, fp8=format == "fp8")
            write_beside_weights(stage, model.base, model.chat, provenance)
        kl, held_out = None, rows.held_out if rows and fits_beside_its_export(model) else None
        if check:
            say("Reading it back.")
            if held_out:
                kl = divergence_on_rows(model, weights, held_out)
            else:
                kl = divergence_layer_by_layer(model, weights, merged)
            if not kl < _most_divergence(kind, onto_original):
                raise UserError(
                    f"The export's KL from the trained model is {kl:.3g}. That is broken, so it was not kept."
                )
        _check_destination(model, destination, beside)  # again, since minutes may have passed
    if beside:
        atomic.write_text(beside, for_ollama)
    return Export(destination, _bytes_in(destination), kl, held_out=len(held_out or ()))


def _room(model: ModelSource) -> AbstractContextManager[None]:
    """For one matrix's temporaries. Handing them back after each would take as long as the work on them."""
    widest = max((layer.weight.numel() for layer in model.base.linears.values()), default=0)
    ceiling = model.base.backend.used_memory() + 2 * SHARD_BYTES + 16 * 4 * widest
    return heap_held_to(lambda: ceiling)


def _bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def _most_divergence(kind: str, onto_original: bool) -> float:
    """The KL past which an export is broken, not merely rounded."""
    if kind in ("merged", "BF16") and not onto_original:
        return 0.02
    if kind in ("fp8", "Q8_0") and not onto_original:
        return 0.25
    return 1.5  # it is as far off as 4 bits are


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
