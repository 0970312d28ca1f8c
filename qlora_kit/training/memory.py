"""A job's memory, part by part: what `qlora-kit plan` shows, and the budget that training gives its activations."""

from dataclasses import dataclass
from typing import Any

import torch

from qlora_kit.config import Config
from qlora_kit.console import counted, size, table
from qlora_kit.errors import UserError
from qlora_kit.model import KERNEL_BYTES, KERNELS_KEPT
from qlora_kit.model.block import has_block
from qlora_kit.model.device import free_memory, release_memory, used_memory
from qlora_kit.model.footprint import Footprint
from qlora_kit.model.graphs import LARGEST, LAUNCH_BOUND, common_sizes
from qlora_kit.model.plan import Plan
from qlora_kit.model.recompute import Thrift
from qlora_kit.packing import Pack, Size, divide
from qlora_kit.training.job import Job

# What the libraries take once they compute. On CPU: kernels paged in, and the BLAS's buffers. On CUDA: workspaces.
LIBRARIES = {"cpu": 200 * 2**20, "cuda": 200 * 2**20}
# Allocators hold more than is live, since freed blocks don't fit all later requests.
SLACK = {"cpu": 1.16, "cuda": 1.08}
# Given room, the CPU's heap is left this much, since memory that is handed back must be faulted in again.
ROOM = {"cpu": 1.23, "cuda": SLACK["cuda"]}
STEPS_SAMPLED = 200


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


class Memory:
    """Make it before the weights load: on CPU it counts what the process already holds."""

    def __init__(self, job: Job, ranks: int = 1, weights_loaded: bool = False):
        self.job, self.ranks, self.device = job, ranks, job.base.device
        train = job.config.train
        is_here = self.device.type == "cpu" or torch.cuda.is_available()
        if not (is_here or train.memory_limit):
            raise UserError("To plan for a GPU that isn't here, give its size, such as train.memory_limit=24GiB.")
        release_memory()
        quantized, plain = job.base.planned_bytes()
        held = used_memory(self.device) if is_here else 0
        neighbours = ranks if self.device.type == "cpu" else 1
        self.limit = int(train.memory_limit or held + 0.95 * free_memory(self.device) / neighbours)
        libraries = LIBRARIES[self.device.type]
        if self.device.type == "cpu" and job.base.dtype == torch.bfloat16:
            libraries += KERNELS_KEPT * KERNEL_BYTES
        self.parts = {
            "quantized weights": int(
                quantized * (0.97 / ranks + 0.03 if train.shard_base else 1)
            ),  # constants stay whole
            "embeddings, head and other unquantized weights": plain,
            "adapters and their gradients": 8 * job.trainable,
            "optimizer": (2 if train.optimizer.endswith("8bit") else 8) * job.trainable,
            "process and libraries": held - weights_loaded * (quantized + plain) + libraries,
        }

    @property
    def for_allocator(self) -> int:
        """Paged state is not the allocator's."""
        return self.limit - (self.parts["optimizer"] if self.job.config.train.optimizer.startswith("paged") else 0)

    def plan(self, path: str, packable: float) -> Plan:
        job = self.job
        footprint = Footprint.of(job.base, path, job.config.lora.r, bool(job.chat.new_ids))
        budget = (self.limit - sum(self.parts.values())) / SLACK[self.device.type]
        self.latest = Plan(footprint, int(budget), packable, share=not job.config.lora.dropout)
        return self.latest

    def ceiling(self) -> float:
        """On CPU nothing fails at the limit, so the process is held to what was planned, and short of the limit."""
        planned = sum(self.parts.values()) + ROOM["cpu"] * self.latest.most_needed
        return min(1.02 * planned - self.latest.footprint.weight / 2, self.limit - LIBRARIES["cpu"] / 2)

    def expected_plan(self) -> Plan:
        """Only the probe knows the path, and it needs the weights."""
        return self.plan("fused" if has_block(self.job.base.skeleton.config) else "packed", float("inf"))

    def check(self, plan: Plan) -> None:
        tokens, where = self.job.longest
        if plan.longest < 2:
            raise UserError(
                f"The job doesn't fit in {size(self.limit)}: weights, adapters, optimizer and libraries take "
                f"{size(sum(self.parts.values()))} before any example. `qlora-kit plan` shows the parts."
            )
        if tokens > plan.longest:
            raise UserError(
                f"An example of {tokens:,} tokens ({where}) doesn't fit in {size(self.limit)}; up to "
                f"{plan.longest:,} would. Lower data.max_length to that, or give the run more memory."
            )

    def _sample(self, plan: Plan) -> list[Pack]:
        """The packs of the first steps, in all processes."""
        packs = []
        for examples in map(self.job.batches, range(1, min(self.job.steps, STEPS_SAMPLED) + 1)):
            for share in divide(examples, self.ranks, plan.share):
                packs += [pack for _, pack in plan.packs([examples[index] for index in share])]
        return packs

    def graph_sizes(self, plan: Plan) -> dict[Size, list[Pack]]:
        """The sizes to record CUDA graphs for, with packs of each."""
        job, footprint = self.job, plan.footprint
        is_sharded = job.config.train.shard_base and self.ranks > 1
        if self.device.type != "cuda" or footprint.uses_tiles or is_sharded:
            return {}
        weights_in_layer = sum(module.weight.numel() for module in job.base.linears.values()) / footprint.layers
        largest = min(LARGEST, LAUNCH_BOUND / weights_in_layer)
        small = [pack for pack in self._sample(plan) if len(pack) <= largest and pack.size.longest < plan.packable]
        sizes = common_sizes(small, repeats=max(1, job.steps / STEPS_SAMPLED) / self.ranks)
        room = min(plan.budget / 3, plan.budget - footprint.bytes(Size.of_one(job.longest[0]), Thrift()))
        return {size: packs for size, packs in sizes.items() if footprint.of_graphs([size]) < room}

    def report(self) -> MemoryReport:
        job, plan = self.job, self.expected_plan()
        graphs = plan.footprint.of_graphs(self.graph_sizes(plan) if has_block(job.base.skeleton.config) else ())
        plan.set_budget(plan.budget - graphs)
        passes = [Size.of_one(job.longest[0] - 1)._replace(scored=1), *(pack.size for pack in self._sample(plan))]
        if job.steps < job.batches.per_epoch and job.steps <= STEPS_SAMPLED and job.longest[0] <= plan.longest:
            passes.pop(0)  # a short run may never meet the longest example
        activations = graphs + max(plan.footprint.bytes(size, plan.thrift(size)) for size in passes)
        least, most = (activations * factor[self.device.type] for factor in (SLACK, ROOM))
        parts = self.parts | {"activations": int(max(least, min(most, self.limit - sum(self.parts.values()))))}
        largest = max(passes)
        return MemoryReport(
            self.device.type, parts, self.limit, job.longest[0], plan.longest, largest.rows, plan.thrift(largest).layers
        )


def plan(config: Config, device: str | None = None, ranks: int = 1) -> MemoryReport:
    kind = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return Memory(Job(config, torch.device(kind)), ranks).report()
