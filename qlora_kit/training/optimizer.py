"""AdamW over all the adapters as one flat tensor.

One tensor means one clip, one all-reduce and one optimizer launch. It is also what makes paging real: bitsandbytes
pages only tensors of 100,000 elements or more, which leaves out most adapters taken one by one.
"""

import math
import weakref

import bitsandbytes
import torch
from torch import Tensor, nn

from qlora_kit.backend import backend_of
from qlora_kit.config import Train

PAGED_MINIMUM = 100_096
BLOCK = 256  # the 8-bit state has a scale for each block, which should not straddle two adapters

_spare_pages: list[Tensor] = []


class _AdamW(bitsandbytes.optim.optimizer.Optimizer2State):
    def step(self) -> None:
        """bitsandbytes' own step, for one parameter, and without its two waits for the device."""
        group = self.param_groups[0]
        self.prefetch_state(group["params"][0])
        self.update_step(group, group["params"][0], 0, 0)

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """bitsandbytes never frees managed memory, so a later run in this process takes over an earlier one's."""
        fitting = [i for i, b in enumerate(_spare_pages) if b.dtype == dtype and len(b) >= len(p) and self.is_paged]
        pages = _spare_pages.pop(fitting[0]) if fitting else super().get_state_buffer(p, dtype)
        if not getattr(pages, "is_paged", False):
            return pages
        weakref.finalize(self, _spare_pages.append, pages)
        buffer = pages[: len(p)].zero_()
        buffer.is_paged, buffer.page_deviceid = True, pages.page_deviceid
        return buffer


class Optimizer:
    def __init__(self, named: dict[str, nn.Parameter], kind: str, weight_decay: float):
        """It takes those that need a gradient."""
        self.layout = [name for name, parameter in named.items() if parameter.requires_grad]  # their order
        parameters = [named[name] for name in self.layout]
        device = parameters[0].device
        self.backend = backend_of(device)
        sizes = [-(-p.numel() // BLOCK) * BLOCK for p in parameters]
        self.weights = nn.Parameter(torch.zeros(max(sum(sizes), PAGED_MINIMUM), device=device))
        self.weights.grad = self.gradient = torch.zeros_like(self.weights)
        start = 0
        for p, size in zip(parameters, sizes, strict=True):
            span = slice(start, start + p.numel())
            p.data = self.weights.data[span].view_as(p).copy_(p.data)
            p.grad = self.gradient[span].view_as(p)
            start += size
        if kind == "adamw":
            self.inner = torch.optim.AdamW([self.weights], weight_decay=weight_decay, fused=True)
            moments = {name: torch.zeros_like(self.gradient) for name in ("exp_avg", "exp_avg_sq")}
            self.inner.state[self.weights] = {"step": torch.zeros((), device=device), **moments}
        else:
            options = {"optim_bits": 8 if kind.endswith("8bit") else 32, "is_paged": self.backend.has_own_memory}
            self.inner = _AdamW("adam", [self.weights], weight_decay=weight_decay, **options)
            self.inner.init_state(self.inner.param_groups[0], self.weights, 0, 0)

    def step(self, learning_rate: float) -> None:
        self.inner.param_groups[0]["lr"] = learning_rate
        self.inner.step()

    def state(self) -> dict[str, Tensor]:
        self.backend.synchronize()  # to PyTorch, paged state is on the host, where it would be read without waiting
        state = {name: torch.as_tensor(value) for name, value in self.inner.state[self.weights].items()}
        return {"weights": self.weights.data, **state}

    def restore(self, saved: dict[str, Tensor]) -> None:
        """In place, where `load_state_dict` would swap the paged buffers for ordinary ones."""
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
        state = self.inner.state[self.weights]
        if isinstance(state["step"], int):
            state["step"] = int(saved["step"])


def learning_rate(train: Train, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of zero."""
    warmup = math.ceil(train.warmup * steps if train.warmup < 1 else train.warmup)
    if step <= warmup:
        return train.learning_rate * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    if train.schedule == "cosine":
        return train.learning_rate * ((1 + math.cos(math.pi * progress)) / 2)
    if train.schedule == "linear":
        return train.learning_rate * (1 - progress)
    return train.learning_rate
