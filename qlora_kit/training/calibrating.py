"""A run's calibrated base: the one that it has, its parent's, one that a like run has made, or a new one."""

import json
from pathlib import Path

import filelock
import xxhash

from qlora_kit import atomic
from qlora_kit.backend import release_memory
from qlora_kit.calibration import METHOD
from qlora_kit.calibration.four_bit import write_calibrated
from qlora_kit.calibration.sample import draw
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.ranks import Ranks
from qlora_kit.runs.directory import RunDirectory
from qlora_kit.training.setup import TrainingSetup
from qlora_kit.weights.base import Codes
from qlora_kit.weights.calibrated import CALIBRATED, cached_base, codes_of, find_codes, whole_codes


def codes_for_run(setup: TrainingSetup, directory: RunDirectory, ranks: Ranks, memory: int) -> Codes:
    """One process makes them, since a GPU's sums need not come out alike twice."""
    own = _find_or_make(setup, directory, memory) if ranks.is_main else None
    main = ranks.from_main(own)
    assert main
    own = own or whole_codes(main.folder, main.fingerprint) or find_codes(directory.path.resolve(), main.fingerprint)
    if None in ranks.gather(own):  # a machine that doesn't share the first one's disk
        own = _receive(main, own, ranks)
    assert own
    return own


def _find_or_make(setup: TrainingSetup, directory: RunDirectory, memory: int) -> Codes:
    base, parent = setup.base, setup.parent
    if directory.info and directory.info.codes:
        if codes := find_codes(directory.path.resolve(), directory.info.codes):
            return codes
        raise UserError(
            f"{directory.path / CALIBRATED} is missing or damaged. Restore it, or start anew with --restart."
        )
    if setup.start and parent and parent.codes and parent.is_of(base):
        layouts = (each.model_dump(exclude={"compute_dtype"}) for each in (parent.quantization, base.quantization))
        if next(layouts) == next(layouts):
            return codes_of(setup.start, parent.codes)
    examples = draw(setup.train)
    digest = xxhash.xxh3_128(json.dumps([METHOD, base.fingerprint, base.quantization.model_dump()]).encode())
    for example in examples:
        digest.update(example.ids.tobytes() + example.learned.tobytes())
    folder = cached_base(digest.hexdigest())
    with atomic.writing(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):  # a sweep's runs may start together
        if codes := whole_codes(folder):
            say("Using the calibrated base of an earlier run on this data.")
            return codes
        atomic.remove(folder)
        say("Calibrating the base's rounding.")
        with atomic.staged(folder) as stage:
            fingerprint = write_calibrated(stage, base, setup.chat.tokenizer, examples, memory)
    release_memory()
    return Codes(folder, fingerprint)


def _receive(main: Codes, own: Codes | None, ranks: Ranks) -> Codes:
    """File by file, into the cache. Each process that lacks them keeps its own copy."""
    names = ranks.from_main(sorted(path.name for path in main.folder.iterdir()) if ranks.is_main else [])
    files = ((name, ranks.from_main(Path(main.folder, name).read_bytes() if ranks.is_main else b"")) for name in names)
    if own:
        for _ in files:
            pass
        return own
    folder = cached_base(f"{main.fingerprint}-{ranks.index}")
    atomic.remove(folder)
    with atomic.staged(folder) as stage:
        stage.mkdir()
        for name, content in files:
            (stage / name).write_bytes(content)
    return Codes(folder, main.fingerprint)
