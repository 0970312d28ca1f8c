"""The model's own forward pass on a pack's routes, around our linear layers and head.

It serves families whose attention or state the packed path doesn't know. Those run once for each route, with padding.
The products, which are most of the work, still run once for each row of the pack.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from qlora_kit.engine.anatomy import Anatomy
from qlora_kit.engine.ending import Ending, states_before_head
from qlora_kit.engine.memory.footprint import Footprint
from qlora_kit.engine.packed import rope_limit, row_keys
from qlora_kit.engine.paths import Arrays, Inputs, Path, Work
from qlora_kit.engine.shortcuts import Shared
from qlora_kit.engine.wiring import Wiring
from qlora_kit.kernels.attention import without_cudnn
from qlora_kit.kernels.elementwise import Kernels
from qlora_kit.kernels.mixers import Forest
from qlora_kit.weights.base import Base


class PaddedPath(Path):
    name = "packed, with padded attention"
    pads = True

    def __init__(self, model: nn.Module, base: Base, ending: Ending):
        super().__init__(model, base)
        self.wiring, self.head = Wiring(model, Anatomy()), ending.head(model, Kernels())
        self.longest = rope_limit(base.text_config) - 1  # a batch may be padded by one more

    def footprint(self) -> Footprint:
        return Footprint.of_padded_path(self.base)

    def _arrays(self, work: Work) -> Arrays:
        arrays = {"tokens": work.pack.tokens, "rows": work.pack.rows}
        return arrays | ({"row keys": row_keys(work.pack)} if work.dropout else {})

    @contextmanager
    def _running(self, work: Work, inputs: Inputs) -> Iterator[Tensor]:
        forest = Forest(work.pack, self.backend)
        shared = Shared(None, forest, row_keys=inputs.get("row keys"), has_routes=True)
        with self.wiring.installed(shared), self._recomputing(work.recomputation), without_cudnn():
            states = states_before_head(self.model, input_ids=forest.routes.spread(inputs["tokens"]))
            yield forest.routes.collect(states)[inputs["rows"]]
