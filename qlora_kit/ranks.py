"""This process's place among those that a launcher started, if it started several."""

import atexit
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor

from qlora_kit.backend import Backend, backend_of, has_gpu

# One process waits while another downloads, prepares data or hashes weights. NCCL would allow ten minutes. A launcher
# still ends them all as soon as one fails.
LONGEST_WAIT = timedelta(days=1)


def _state() -> PartialState:
    return PartialState(cpu=not has_gpu(), timeout=LONGEST_WAIT)


def own_backend() -> Backend:
    """This process's GPU, or else the CPU."""
    return backend_of(_state().device)


@dataclass(frozen=True)
class Ranks:
    """The default is a process that works alone."""

    count: int = 1
    index: int = 0
    in_lockstep: bool = False  # with a sharded base all must make the same passes, since each gathers from the others

    @staticmethod
    def launched(shard_base: bool) -> "Ranks":
        state = _state()
        return Ranks(state.num_processes, state.process_index, shard_base and state.num_processes > 1)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def from_main[T](self, value: T) -> T:
        return broadcast_object_list([value])[0] if self.count > 1 else value

    def gather[T](self, value: T) -> list[T]:
        return gather_object([value]) if self.count > 1 else [value]

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def one_for_each_machine_first(self) -> AbstractContextManager[None]:
        """So that the others find its downloads and its prepared data."""
        return _state().local_main_process_first()

    def finish(self) -> None:
        _state().wait_for_everyone()  # a launcher ends all processes as soon as one exits with an error
        atexit.register(_state().destroy_process_group)  # only now: with a process missing, it could wait for it
