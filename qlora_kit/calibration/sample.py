"""The tokens that calibration learns from."""

from bisect import bisect_right

import numpy as np

from qlora_kit.calibration.compensation import ROWS_AT_A_TIME
from qlora_kit.calibration.target import CantCalibrate
from qlora_kit.console import say, size
from qlora_kit.data.corpus import Corpus
from qlora_kit.engine.memory.footprint import FLOAT
from qlora_kit.engine.paths import Path
from qlora_kit.packing import Example, Pack, build_pack, computed_rows
from qlora_kit.weights.base import Base

MOST_ITEMS = 2048
FEWEST, FEWEST_WANTED, MOST_WANTED = 512, 4096, 65536  # tokens
LONGEST = 2048  # tokens of one example
CHECKED_SHARE = 0.08
BYTES_FOR_A_WEIGHT = 36  # of the matrix at hand: itself, its aim, scales, errors and codes


def draw(corpus: Corpus) -> list[Example]:
    """In an order that depends on the data alone, so that the runs of a sweep have the same."""
    return corpus.examples(np.random.default_rng(0).permutation(len(corpus))[:MOST_ITEMS])


def rows_that_fit(base: Base, memory: int) -> int:
    """As many as are of use, or as fit in so many bytes."""
    shapes = [layer.weight.shape for layer in base.linears.values()] + [
        stack.shape[1:] for stack in base.stacks.values()
    ]
    widest, hidden = max(map(max, shapes)), base.skeleton.get_input_embeddings().embedding_dim
    wanted = max(FEWEST_WANTED, int(base.backend.sample_rows_for_a_column * widest))
    for stack in base.stacks.values():  # an expert sees only its share
        wanted = max(wanted, min(MOST_WANTED, 2 * hidden * len(stack) // base.active_experts))
    rounded = sum(layer.weight.numel() for layer in base.linears.values()) + sum(
        s.numel() for s in base.stacks.values()
    )
    resident = (base.weight_count - rounded) * base.dtype.itemsize
    if base.has_lookups_on_host:
        resident -= sum(table.weight.numel() for table in base.lookups.values()) * base.dtype.itemsize
    moments = FLOAT * widest**2
    working = max(3 * moments, 2 * moments + BYTES_FOR_A_WEIGHT * max(shape.numel() for shape in shapes))
    working += 4 * FLOAT * ROWS_AT_A_TIME * widest + sum(stack.numel() for stack in list(base.stacks.values())[:2])
    for_a_row = 2 * base.dtype.itemsize * (4 * widest + 12 * hidden)  # both halves, of an MLP and what waits for it
    fitting = int((memory / base.backend.least_slack - resident - working) / for_a_row)
    if fitting < FEWEST:
        needed = (resident + working + FEWEST * for_a_row) * base.backend.least_slack
        raise CantCalibrate(f"Calibrating this model takes {size(needed)}, and there is room for {size(memory)}.")
    if fitting < wanted:
        say(f"There is memory to calibrate on {fitting:,} tokens, of the {wanted:,} that would be of use.")
    return min(wanted, fitting)


class Sample:
    def __init__(self, examples: list[Example], rows: int, path: Path):
        longest = int(min(path.longest, LONGEST, rows // 2))
        cut = [Example(e.ids[:longest], np.arange(min(len(e.ids), longest)) > 0) for e in examples]

        def cost(count: int) -> int:
            """Layers that run on padded routes share nothing."""
            padded = count * max(len(example.ids) for example in cut[:count]) // 2 if path.pads else 0
            return max(padded, computed_rows(cut[:count]))

        pack = build_pack(cut[: max(1, bisect_right(range(1, len(cut) + 1), rows, key=cost))])
        self.pack = _doubled(pack)
        # A shared prefix is there only once. It counts for more, but not for all its uses, or it would drown the rest.
        uses = np.bincount(np.concatenate(pack.routes), minlength=len(pack))
        self.weights = (uses**0.25).astype(np.float32)
        own = np.flatnonzero(uses == 1)
        self.is_checked = np.zeros(len(pack), bool)  # the last examples' rows, which are not learned from
        self.is_checked[own[len(own) - int(CHECKED_SHARE * len(own)) :]] = True


def _doubled(pack: Pack) -> Pack:
    """Two copies that share nothing, and whose rows all reach the head."""
    tokens, positions, seeds = (np.tile(array, 2) for array in (pack.tokens, pack.positions, pack.seeds))
    ends, rows = np.append(pack.subtree_end, pack.subtree_end + len(pack)), np.arange(2 * len(pack))
    return Pack([*pack.examples, *pack.examples], tokens, positions, ends, seeds, rows, tokens, rows)
