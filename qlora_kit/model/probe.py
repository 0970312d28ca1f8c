"""Which path to use: the fastest one that gives the stock model's answers, here, on this device.

Two short examples that share a prefix go through both, forward and backward. In the pack, a third example lies before
them and counts for nothing: if any gradient reaches it, the model carries state from one example to the next.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from qlora_kit.model.base import Base
from qlora_kit.model.block import has_block
from qlora_kit.model.device import is_out_of_memory
from qlora_kit.model.paths import FusedPath, PackedPath, StockPath
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.scorer import Scorer
from qlora_kit.packing import Example, build_pack

# Relative error. Two right implementations in 16 bits differ by a few percent; a wrong one is off by about 1.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.2}
TEXT = "The old bridge over the river was closed for a week, so we took the ferry to the market instead."
LENGTH, SHARED = 12, 5
COMPILE_FROM = 4e15  # tokens x weights: half a million tokens through an 8B model


def repays_compiling(base: Base, tokens: float) -> bool:
    """Compiling takes about a minute cold. On CPU it needs a C++ compiler, and matrix products leave it little to win."""
    weights = sum(parameter.numel() for parameter in base.skeleton.parameters())
    return base.device.type == "cuda" and tokens * max(weights, 2e9) > COMPILE_FROM


def choose_path(model: nn.Module, sample: list[int], compiled: bool = False, gradients: bool = True) -> Scorer:
    """`sample` is the tokens of TEXT. Natural text keeps rounding errors at their usual size."""
    stock = StockPath(model)
    kinds = [FusedPath, PackedPath] if has_block(model.config) else [PackedPath]
    candidates = [(kind, compile_) for kind in kinds for compile_ in ([True, False] if compiled else [False])]
    rejected = []
    with _random_adapters(model, gradients) as adapters:
        probe = _Probe(stock, np.resize(np.array(sample, np.int32), 2 * LENGTH), adapters)
        for kind, compile_ in candidates:
            try:
                fast = kind(model, compile_)
                probe.check(Scorer(fast, stock))
                return Scorer(fast, stock, rejected)
            except Exception as error:  # whatever an unknown model or a compiler raises, the stock path remains
                if is_out_of_memory(error):
                    raise
                reason = str(error).strip().partition("\n")[0][:200]
                rejected.append(f"{'compiled ' * compile_}{kind.name}: {reason}")
    return Scorer(stock, stock, rejected)


class _Probe:
    def __init__(self, stock: StockPath, tokens: np.ndarray, adapters: list[Tensor]):
        self.stock, self.adapters = stock, adapters
        pair = np.stack([tokens[:LENGTH], np.concatenate([tokens[:SHARED], tokens[LENGTH + SHARED :]])])
        self.examples = [Example(ids, np.arange(LENGTH) > 0) for ids in pair]
        self.decoy = Example(np.array([0, *tokens[1:4]], np.int32), np.arange(4) > 0)  # sorts first
        ids = torch.as_tensor(pair, device=stock.device).long()
        with torch.set_grad_enabled(bool(adapters)):
            logits = stock.model(ids[:, :-1], use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None]).flatten()
            if adapters:
                (-logprobs.sum()).backward()
        self.tolerance = TOLERANCE[stock.model.get_input_embeddings().weight.dtype]
        self.logprobs, self.gradients = logprobs.detach().cpu().numpy(), self._take_gradients()

    def _take_gradients(self) -> list[Tensor]:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.adapters]
        for parameter in self.adapters:
            parameter.grad = None
        return gradients

    def check(self, scorer: Scorer) -> None:
        self._take_gradients()
        pack = build_pack([self.decoy, *self.examples])
        weights = np.bincount(pack.pair[len(self.decoy.targets) :], minlength=len(pack.rows))
        if self.adapters or not isinstance(scorer.fast, FusedPath):
            with _embedding_gradient(self.stock.model) as reached:
                logprobs = scorer.backward(pack, weights, Thrift(), False).cpu().numpy()
            if reached()[pack.subtree_end[0] > np.arange(len(pack))].any() and pack.subtree_end[0] < len(pack):
                raise NotImplementedError("it carries state from one example to the next")
            logprobs = logprobs[pack.pair[len(self.decoy.targets) :]]
        else:
            logprobs = np.concatenate([scores for scores, _ in scorer.score(pack, Thrift())[1:]])
        errors = [np.linalg.norm(logprobs - self.logprobs) / np.linalg.norm(self.logprobs) * 4]
        if self.adapters:
            differences = torch._foreach_sub(self._take_gradients(), self.gradients)
            errors.append(
                float(torch.nn.utils.get_total_norm(differences) / torch.nn.utils.get_total_norm(self.gradients))
            )
        if not np.max(errors) <= self.tolerance:
            raise NotImplementedError(f"it differs from the stock model by {np.max(errors):.1e}")


@contextmanager
def _embedding_gradient(model: nn.Module) -> Iterator[Callable[[], np.ndarray]]:
    """Gives a function that tells, for each row, whether a gradient has reached its embedding."""
    taps = []

    def tap(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        taps.append(torch.zeros_like(output, requires_grad=True))
        return output + taps[-1]

    with model.get_input_embeddings().register_forward_hook(tap):
        yield lambda: taps[0].grad.ne(0).any(-1).flatten().cpu().numpy()


@contextmanager
def _random_adapters(model: nn.Module, wanted: bool) -> Iterator[list[Tensor]]:
    """A new adapter's B is zero, which would hide any fault in how adapters are applied."""
    adapters = {name: p for name, p in model.named_parameters() if p.requires_grad and wanted}
    blank = [p.data for name, p in adapters.items() if "lora_B" in name and not p.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in blank:
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.002)
        yield list(adapters.values())
    finally:
        for weight in blank:
            weight.zero_()
        model.zero_grad()
