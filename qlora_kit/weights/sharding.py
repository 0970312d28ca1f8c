"""4-bit weights spread over the processes with FSDP2, and gathered for one product at a time.

Our paths call no module hooks, so each weight drives FSDP itself, through `unshard` and `reshard`. Only the packed
weights are sharded; their constants, a thirtieth of the size, stay whole in every process.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from qlora_kit.weights.quantized import FourBit, QuantizedWeight, constant_bytes


class _Words(nn.Module):
    def __init__(self, packed: Tensor):
        super().__init__()
        padded = nn.functional.pad(packed.flatten().view(torch.uint8), (0, -packed.nbytes % 4))
        self.words = nn.Parameter(padded.view(torch.float32), False)  # FSDP moves floats; it never reads them


class Sharded(QuantizedWeight):
    def __init__(self, whole: FourBit, mesh: DeviceMesh):
        self.state, self.whole_bytes = whole.state, whole.packed.nbytes
        self.shard = fully_shard(_Words(whole.packed), mesh=mesh)

    @property
    def nbytes(self) -> int:
        return self.shard.words.to_local().nbytes + constant_bytes(self.state)

    @contextmanager
    def whole(self) -> Iterator[FourBit]:
        self.shard.unshard()
        try:
            yield FourBit(self.shard.words.data.view(torch.uint8)[: self.whole_bytes, None], self.state)
        finally:
            self.shard.reshard()

    def dense(self) -> Tensor:
        with self.whole() as weight:
            return weight.dense()

    def as_attribute(self) -> Tensor:
        """Its shape and device, for PEFT. Gathering it would need every process to ask at once."""
        blank = torch.full((), torch.nan, dtype=self.state.dtype, device=self.state.absmax.device)
        return blank.expand(self.state.shape)
