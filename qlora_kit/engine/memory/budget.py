"""How much memory there is for a pass, and for whatever else would like some."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from qlora_kit.backend import Backend, release_memory
from qlora_kit.config import Train
from qlora_kit.console import size
from qlora_kit.engine import graphs
from qlora_kit.engine.memory.footprint import FLOAT, Footprint
from qlora_kit.engine.memory.planner import Planner
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.errors import UserError
from qlora_kit.packing import Group, Pack, Size, divide
from qlora_kit.weights.base import Base

STEPS_SAMPLED = 200
SHARE_OF_FREE = 0.95
SHARE_OF_WEIGHTS = 0.4  # of the memory, past which the rest is taken to be short
SHARE_OF_CONSTANTS = 0.03  # of 4-bit weights. Sharding leaves them whole in every process.
COMPILE_FROM = 8e15  # tokens x weights: a million tokens through an 8B model
SMALLEST_MODEL = 2e9  # weights. A smaller model's pass is no faster, since launches bound it.


class Budget:
    """Of a model that only scores and generates: most of whatever is free."""

    needs_gradients = False
    repays_compiling = False
    longest = 0  # of the examples, if they are known

    def __init__(self, backend: Backend):
        self.backend = backend

    def planner(self, footprint: Footprint, packable: float) -> Planner:
        return Planner(footprint.without_gradients(), int(0.7 * self.backend.free_memory()), packable)

    def can_spare(self, count: int) -> bool:
        """So many bytes, for what only saves time."""
        return 2 * count < self.backend.free_memory()

    def place_lookups(self, base: Base, room: float) -> None:
        """Before the weights load. On the host, such tables cost a wait and a copy in each pass."""
        base.has_lookups_on_host = False
        is_short = sum(base.planned_bytes()) > SHARE_OF_WEIGHTS * room
        base.has_lookups_on_host = bool(base.lookups) and self.backend.has_own_memory and is_short

    def can_load(self, count: int) -> bool:
        """A model of so many bytes, with what transformers needs to convert and run it."""
        return 1.5 * count < self.backend.free_memory()


@dataclass
class Workload:
    """What a run will ask of the engine."""

    base: Base
    settings: Train
    trainable: int  # parameters
    has_reference: bool  # a copy of them as they started
    has_dora: bool
    has_dropout: bool
    steps: int
    groups: Callable[[int], list[Group]]  # of each step
    tokens: float  # in all steps
    longest: int  # of the examples, in tokens
    where_longest: str
    meets_longest_late: bool  # perhaps after the steps that are sampled


class TrainingBudget(Budget):
    """Make it before the weights load: on CPU it counts what the process already holds."""

    needs_gradients = True

    def __init__(self, workload: Workload, processes: int = 1, weights_loaded: bool = False):
        base, settings = workload.base, workload.settings
        super().__init__(base.backend)
        if not (self.backend.is_present or settings.memory_limit):
            raise UserError("To plan for a GPU that isn't here, give its size, such as train.memory_limit=24GiB.")
        self.workload, self.processes, self.longest = workload, processes, workload.longest
        self.is_sharded = settings.shard_base and processes > 1
        work = workload.tokens / processes * max(base.weight_count, SMALLEST_MODEL)
        # With a sharded base, a failure in one process would stall the rest.
        self.repays_compiling = self.backend.is_asynchronous and work > COMPILE_FROM and not self.is_sharded
        self._latest: Planner | None = None

        release_memory()
        held = self.backend.used_memory()
        neighbours = 1 if self.backend.has_own_memory else processes
        self.limit = int(settings.memory_limit or held + SHARE_OF_FREE * self.backend.free_memory() / neighbours)
        if not weights_loaded:
            self.place_lookups(base, self.limit)
        quantized, plain = base.planned_bytes()
        if weights_loaded:
            held -= quantized + plain
        if self.is_sharded:
            quantized = int(quantized * (SHARE_OF_CONSTANTS + (1 - SHARE_OF_CONSTANTS) / processes))
        moment = 1 if settings.optimizer.endswith("8bit") else FLOAT
        self.parts = {
            "quantized weights": quantized,
            "embeddings, head and other unquantized weights": plain,
            "adapters and their gradients": 2 * FLOAT * workload.trainable,
            "optimizer": 2 * moment * workload.trainable,
            "process and libraries": held + self.backend.library_memory(base.dtype),
        }
        if workload.has_reference:
            self.parts["adapters as they started"] = FLOAT * workload.trainable

    @property
    def before_activations(self) -> int:
        return sum(self.parts.values())

    def can_spare(self, count: int) -> bool:
        """The plan has no part for it."""
        return False

    def enforced(self) -> AbstractContextManager[None]:
        """Paged optimizer state is not the allocator's."""
        is_paged = self.backend.has_own_memory and self.workload.settings.optimizer.startswith("paged")
        return self.backend.held_to(self.limit - (self.parts["optimizer"] if is_paged else 0), self._planned_so_far)

    def _planned_so_far(self) -> float:
        if not self._latest:
            return 0
        planned = self.before_activations + self.backend.wanted_slack * self._latest.most_needed
        return 1.02 * planned - self._latest.footprint.fixed / 2  # one more weight can come before the next look

    def planner(self, footprint: Footprint, packable: float) -> Planner:
        room = (self.limit - self.before_activations) / self.backend.least_slack
        if self.workload.has_dora:
            footprint = footprint.with_dora(self.workload.base, self.workload.has_dropout)
        self._latest = Planner(footprint, int(room), packable, share=not self.workload.has_dropout)
        return self._latest

    def check(self, planner: Planner) -> None:
        if planner.longest < 2:
            raise UserError(
                f"The job doesn't fit in {size(self.limit)}: weights, adapters, optimizer and libraries take "
                f"{size(self.before_activations)} before any example. `qlora-kit plan` shows the parts."
            )
        if self.longest > planner.longest:
            raise UserError(
                f"An example of {self.longest:,} tokens ({self.workload.where_longest}) doesn't fit in "
                f"{size(self.limit)}; up to {planner.longest:,} would. Lower data.max_length to that, or give the run "
                "more memory."
            )

    def sample(self, planner: Planner) -> list[tuple[list[Group], Pack]]:
        """The packs of the first steps, in all processes."""
        packs = []
        for groups in map(self.workload.groups, range(1, min(self.workload.steps, STEPS_SAMPLED) + 1)):
            for indices in divide(groups, self.processes, planner.share):
                share = [groups[index] for index in indices]
                packs += [([share[place] for place in places], pack) for places, pack in planner.packs(share)]
        return packs

    def graph_sizes(self, planner: Planner) -> dict[Size, list[tuple[list[Group], Pack]]]:
        """The sizes that are worth a CUDA graph and have room for one, with packs of each."""
        if self.is_sharded or not self.backend.is_asynchronous:
            return {}
        footprint = planner.footprint
        weights_in_layer = sum(m.weight.numel() for m in self.workload.base.linears.values()) / planner.layers
        most_rows = min(graphs.MOST_ROWS, graphs.LAUNCH_BOUND / weights_in_layer)
        small = {
            pack: groups
            for groups, pack in self.sample(planner)
            if len(pack) <= most_rows and pack.size.longest < planner.packable
        }
        sizes = graphs.common_sizes(list(small), repeats=max(1, self.workload.steps / STEPS_SAMPLED) / self.processes)
        room = min(planner.room / 3, planner.room - footprint.bytes(Size.of_one(self.longest), Recomputation()))
        return {
            size: [(small[pack], pack) for pack in packs]
            for size, packs in sizes.items()
            if footprint.of_graphs([size]) < room
        }
