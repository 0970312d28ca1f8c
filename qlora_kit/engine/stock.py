"""The model's own forward pass, one example at a time. It is right for any architecture."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from qlora_kit.engine.memory.footprint import Footprint
from qlora_kit.engine.paths import Arrays, Inputs, Path, Work
from qlora_kit.kernels.attention import without_cudnn
from qlora_kit.kernels.elementwise import Kernels
from qlora_kit.kernels.head import Head
from qlora_kit.packing import Example, Pack
from qlora_kit.weights.base import Base


class StockPath(Path):
    """Its packs share no rows."""

    name = "stock"

    def __init__(self, model: nn.Module, base: Base):
        super().__init__(model, base)
        self.head = Head(lambda logits: logits, model.config.get_text_config().vocab_size, Kernels())
        self.dropouts = [module for module in model.modules() if isinstance(module, LoraLayer)]  # DoRA asks the layer
        self.can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def footprint(self) -> Footprint:
        return Footprint.of_stock_path(self.base)

    def _arrays(self, work: Work) -> Arrays:
        arrays = {}
        for place, example in enumerate(_in_order(work.pack)):
            arrays[f"tokens {place}"] = example.ids.astype(np.int64)  # all, since some models' RoPE depends on length
            arrays[f"rows {place}"] = example.targets - 1
        return arrays

    @contextmanager
    def _running(self, work: Work, inputs: Inputs) -> Iterator[Tensor]:
        with ExitStack() as stack, without_cudnn(), self._recomputing(work.recomputation):
            if work.dropout:
                stack.enter_context(self.backend.own_random_state())
                for module in self.dropouts:
                    stack.callback(module.train().eval)
            logits = []
            for place, example in enumerate(_in_order(work.pack)):
                if work.dropout:
                    torch.manual_seed(example.seed)
                logits.append(self._logits(inputs[f"tokens {place}"], inputs[f"rows {place}"]))
            yield torch.cat(logits) if len(logits) > 1 else logits[0]

    def _logits(self, tokens: Tensor, rows: Tensor) -> Tensor:
        if self.can_skip_logits:
            return self.model(input_ids=tokens[None], use_cache=False, logits_to_keep=rows).logits[0]
        return self.model(input_ids=tokens[None], use_cache=False).logits[0, rows]


def _in_order(pack: Pack) -> list[Example]:
    """As their rows are."""
    first_pairs = [pairs[0] for pairs in pack.per_example(np.arange(len(pack.rows)))]
    return [pack.examples[index] for index in np.argsort(first_pairs)]
