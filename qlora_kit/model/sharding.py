"""4-bit weights spread over the processes with FSDP2, and gathered for one product at a time.

Our paths call no module hooks, so each layer drives FSDP itself, through `unshard` and `reshard`. Only the packed
weights are sharded; their constants, a thirtieth of the size, stay whole in every process.
"""

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from qlora_kit.model.linear import CompressedLinear


class _Packed(nn.Module):
    def __init__(self, packed: Tensor):
        super().__init__()
        self.size = packed.nbytes
        padded = nn.functional.pad(packed.flatten().view(torch.uint8), (0, -self.size % 4))
        self.words = nn.Parameter(padded.view(torch.float32), False)  # FSDP moves floats; it never reads them


class ShardedLinear(CompressedLinear):
    def __init__(self, layer: Linear4bit, mesh: DeviceMesh):
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self.dtype, self.quant_state = layer.compute_dtype, layer.weight.quant_state
        self.stored = fully_shard(_Packed(layer.weight.data), mesh=mesh)

    def decompress(self) -> Tensor:
        self.stored.unshard()
        try:
            packed = self.stored.words.data.view(torch.uint8)[: self.stored.size, None]
            return dequantize_4bit(packed, self.quant_state).to(self.dtype)
        finally:
            self.stored.reshard()

    @property
    def weight(self) -> Tensor:
        """Its shape, type and device, for PEFT. Gathering it would need every process to ask at once."""
        blank = torch.full((), torch.nan, dtype=self.dtype, device=self.quant_state.absmax.device)
        return blank.expand(self.out_features, self.in_features)
