"""Exports below 8 bits. The merged model is first written in 16 bits, and then calibrated like any other checkpoint."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qlora_kit.backend import release_memory
from qlora_kit.calibration.target import CantCalibrate, Target
from qlora_kit.calibration.twins import calibrate
from qlora_kit.config import Quantization
from qlora_kit.console import progress, say
from qlora_kit.exporting.compressed import Layers
from qlora_kit.exporting.merge import Merged
from qlora_kit.exporting.rows import Rows
from qlora_kit.exporting.standard import write_config, write_standard
from qlora_kit.hub import Repo
from qlora_kit.models import ModelSource
from qlora_kit.ranks import own_backend
from qlora_kit.weights.base import Base
from qlora_kit.weights.shards import Shards

SHARE_OF_FREE = 0.7


@contextmanager
def _in_16_bits(beside: Path, model: ModelSource, merged: Merged) -> Iterator[Base]:
    with tempfile.TemporaryDirectory(dir=beside.parent) as folder:
        write_standard(Path(folder), model, merged, fp8=False)
        for code in Path(model.base.repo.file("config.json") or "").parent.glob("*.py"):  # of a model that brings it
            Path(folder, code.name).write_bytes(code.read_bytes())
        yield Base(Repo(folder, None, model.base.repo.trust_remote_code), Quantization(type="none"), own_backend())


def _calibrate(base: Base, model: ModelSource, rows: Rows, target: Target) -> None:
    try:
        say(calibrate(base, model.chat.tokenizer, rows.sample, target, int(SHARE_OF_FREE * base.backend.free_memory())))
    except CantCalibrate as error:
        say(f"Rounding plainly. {error}")
    release_memory()


def calibrate_gguf(path: Path, model: ModelSource, merged: Merged, rows: Rows) -> None:
    from qlora_kit.exporting.gguf_target import GgufTarget

    with _in_16_bits(path, model, merged) as base:
        _calibrate(base, model, rows, GgufTarget(path, base))


def write_compressed(folder: Path, model: ModelSource, merged: Merged, format: str, rows: Rows | None) -> None:
    from qlora_kit.exporting.compressed_target import CompressedTarget, scheme_for

    layers, shards = Layers(merged, format), Shards(folder)
    scheme = scheme_for(format, layers)
    with _in_16_bits(folder, model, merged) as base, tempfile.TemporaryDirectory(dir=folder.parent) as waiting:
        target = CompressedTarget(Path(waiting), base, layers, scheme)
        if rows:
            _calibrate(base, model, rows, target)
        for name in progress("Writing", "layers", target.names):
            shards.add(target.tensors(name))
        for key in base.reader.names:
            if base.destinations.get(key, [None])[0] not in target.names:
                shards.add({key: base.reader.dense(key)})
    shards.finish()
    write_config(folder, model, merged, layers.settings(scheme))
