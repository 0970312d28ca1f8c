"""`qlora-kit plan`: a run's memory, part by part, before any weights load."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qlora_kit.console import counted, size, table
from qlora_kit.engine.anatomy import anatomy_of
from qlora_kit.engine.memory.budget import TrainingBudget
from qlora_kit.engine.memory.footprint import Footprint
from qlora_kit.engine.memory.planner import Planner
from qlora_kit.engine.packed import can_record
from qlora_kit.packing import Size


@dataclass
class MemoryReport:
    device: str
    parts: dict[str, int]
    limit_bytes: int
    longest_example: int
    longest_that_fits: int
    largest_pack: int
    recomputed_layers: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.longest_example <= self.longest_that_fits

    def to_json(self) -> dict[str, Any]:
        return {"peak_bytes": self.peak_bytes, "fits": self.fits, **vars(self)}

    def __str__(self) -> str:
        parts = [(name, size(count).rjust(10)) for name, count in {**self.parts, "peak": self.peak_bytes}.items()]
        return (
            f"{table(parts)}\n\nThe job {'fits' if self.fits else 'does not fit'} in {size(self.limit_bytes)} on "
            f"{self.device}.\nIts longest example has {self.longest_example:,} tokens; up to "
            f"{self.longest_that_fits:,} would fit.\nThe largest pack has {self.largest_pack:,} tokens, and recomputes "
            f"{counted(self.recomputed_layers, 'layer')}."
        )


def expected_planner(budget: TrainingBudget) -> Planner:
    """Only the probe knows the path for sure, and it needs the weights."""
    base = budget.workload.base
    anatomy = anatomy_of(base)
    if (anatomy.heads or anatomy.mixers) and not anatomy.misfit:
        return budget.planner(Footprint.of_packed_path(base, anatomy), np.inf)
    return budget.planner(Footprint.of_padded_path(base), np.inf)


def report(budget: TrainingBudget) -> MemoryReport:
    base, backend, planner = budget.workload.base, budget.backend, expected_planner(budget)
    for_graphs = planner.footprint.of_graphs(budget.graph_sizes(planner) if can_record(base, anatomy_of(base)) else ())
    planner.set_room(planner.room - for_graphs)
    sizes = [pack.size for _, pack in budget.sample(planner)]
    if budget.workload.meets_longest_late or budget.longest > planner.longest:
        sizes.append(Size.of_one(budget.longest - 1)._replace(scored=1))
    live = for_graphs + max(map(planner.needs, sizes))
    wanted = min(live * backend.wanted_slack, budget.limit - budget.before_activations)
    return MemoryReport(
        device=backend.device.type,
        parts=budget.parts | {"activations": int(max(live * backend.least_slack, wanted))},
        limit_bytes=budget.limit,
        longest_example=budget.longest,
        longest_that_fits=planner.longest,
        largest_pack=max(sizes).rows,
        recomputed_layers=planner.recomputation(max(sizes)).layers,
    )
