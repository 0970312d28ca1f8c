"""A base that has been rounded to suit some data, saved as an ordinary bitsandbytes checkpoint.

It is made in the cache, where a sweep finds it, and linked into each run that uses it. An adapter knows it by the
fingerprint of its weights.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from bitsandbytes.functional import QuantState

from qlora_kit import atomic
from qlora_kit.errors import UserError
from qlora_kit.hub import SHARD_INDEX, Repo, in_cache
from qlora_kit.weights.base import Base, Codes
from qlora_kit.weights.formats import Format
from qlora_kit.weights.quantized import FourBit
from qlora_kit.weights.reader import WeightReader
from qlora_kit.weights.stacks import FourBitStack, Stack
from qlora_kit.weights.supplier import Supplier

CALIBRATED = "calibrated-base"
NOTES = "calibration.json"


class Calibrated(Supplier):
    def __init__(self, base: Base):
        assert base.calibrated
        self.base, self.reader = base, WeightReader(Repo(str(base.calibrated.folder)), Format())

    def linear(self, name: str) -> FourBit:
        key, device = self.base.keys.get(name, name), self.base.backend.device
        constants = {own: self.reader.stored(own) for own in self.reader.names if own.startswith(f"{key}.")}
        state = QuantState.from_dict(constants, device)
        state.dtype = self.base.dtype
        return FourBit(self.reader.stored(key).to(device), state)

    def stack(self, name: str) -> Stack:
        return FourBitStack(self.linear(name))


def cached_base(key: str) -> Path:
    return in_cache(f"{CALIBRATED}-{key}")


def fingerprint_of(folder: Path) -> str:
    return WeightReader(Repo(str(folder)), Format()).fingerprint()


def whole_codes(folder: Path, fingerprint: str | None = None) -> Codes | None:
    """Those in the folder, if they are as they were written, and if they are the wanted ones."""
    with suppress(UserError):
        noted = Repo(str(folder)).json(NOTES).get("fingerprint")
        if noted and fingerprint in (None, noted) and fingerprint_of(folder) == noted:
            return Codes(folder, noted)
    return None


def find_codes(near: Path, fingerprint: str | None) -> Codes | None:
    """In an exported adapter, in the run of an adapter or a checkpoint, or in the cache."""
    places = [folder / CALIBRATED for folder in (near, *near.parents[:2])]
    places += in_cache("").glob(cached_base("*").name)
    return next(filter(None, (whole_codes(folder, fingerprint) for folder in places)), None) if fingerprint else None


def codes_of(adapter: Repo, fingerprint: str | None) -> Codes:
    near = Path(adapter.name)
    if not adapter.is_local and (notes := adapter.file(f"{CALIBRATED}/{NOTES}")):
        near, shards = notes.parents[1], adapter.json(f"{CALIBRATED}/{SHARD_INDEX}")["weight_map"].values()
        for shard in sorted(set(shards)):
            adapter.file(f"{CALIBRATED}/{shard}")
    if codes := find_codes(near, fingerprint):
        return codes
    raise UserError(
        f"'{adapter.name}' was trained on a calibrated base, and that is missing or damaged. Restore the run's "
        f"{CALIBRATED} folder. To move an adapter, use `qlora-kit export --format adapter`, which includes it."
    )


def share_codes(folder: Path, into: Path) -> None:
    """On one disk it takes no more room."""

    def link_or_copy(source: str, target: str) -> None:
        try:
            os.link(os.path.realpath(source), target)
        except OSError:
            shutil.copyfile(source, target)

    with atomic.staged(into / CALIBRATED) as stage:
        shutil.copytree(folder, stage, copy_function=link_or_copy)
