"""No fast kernel is trusted until it has matched a plain one on this device. One that fails is dropped on its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from qlora_kit.backend import is_out_of_memory
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.packing import Example, Pack, build_pack, padded

# Of one kernel's relative error: several roundings of its number format, and far less than any fault makes.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


class Disagreement(Exception):
    pass


@contextmanager
def falling_back(name: str, report: Callable[[str], None] | None = None) -> Iterator[None]:
    """Whatever an unknown model, a compiler or a driver raises, a slower way remains: the code after this block."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, UserError):
            raise
        reason = str(error).strip().partition("\n")[0][:200]
        if report:
            report(f"{name}: {reason}")
        else:
            say(f"Going on without {name}: {reason}.")


def branching_pack() -> Pack:
    """With several of a kernel's blocks, a shared prefix, a second tree and padding."""
    sequences = [[1] * 200, [1] * 150 + [2] * 40, [3] * 9]
    pack = build_pack([Example(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in sequences])
    return padded(pack, 256, len(pack.rows))


@contextmanager
def outside_autograd() -> Iterator[None]:
    """Whatever the caller does with the tensors that autograd keeps, such as recomputing them, is not for a trial's."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        yield


def random_tensors(shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The same at every call, and without touching the user's random state."""
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(*shape, generator=generator, device=device).to(dtype) for shape in shapes]


def check_close(got: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    for one, other in zip(got, expected, strict=True):
        error, size = (one.float() - other.float()).norm().item(), other.float().norm().item()
        if not error <= TOLERANCE[dtype] * size:
            raise Disagreement(f"its results differ by {error:.2g} in {size:.2g}")
