"""Which path to use: the fastest one that gives the stock model's answers, here, on this device.

Two short examples that share a prefix go through both, forward and backward. In the pack, a third example lies before
them and counts for nothing: if any gradient reaches it, the model carries state from one example to the next.
A compiled path must then agree with the uncompiled one on two more packs, of other sizes and shapes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from qlora_kit.console import say
from qlora_kit.model.base import Base
from qlora_kit.model.block import has_block
from qlora_kit.model.device import is_out_of_memory
from qlora_kit.model.paths import FusedPath, PackedPath, StockPath
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.scorer import Scorer
from qlora_kit.packing import Example, build_pack

# Of the gradient's relative error, and a quarter of it for the log-probabilities. Two right implementations in
# bfloat16 differ by 4% on SmolLM2; a wrong one is off by about 1.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.2}
TEXT = "The old bridge over the river was closed for a week, so we took the ferry to the market instead."
COMPILE_FROM = 8e15  # tokens x weights: a million tokens through an 8B model


class Outcome(NamedTuple):
    logprobs: np.ndarray
    gradients: list[Tensor]


def repays_compiling(base: Base, tokens: float) -> bool:
    """On CPU it never does: it needs a C++ compiler, and the matrix products leave it little to win."""
    weights = sum(parameter.numel() for parameter in base.skeleton.parameters())
    return base.device.type == "cuda" and tokens * max(weights, 2e9) > COMPILE_FROM


def choose_path(model: nn.Module, sample: list[int], compiled: bool = False, gradients: bool = True) -> Scorer:
    """`sample` is the tokens of TEXT. Natural text keeps rounding errors at their usual size."""
    stock = StockPath(model)
    scorer = Scorer(stock, stock)
    with _random_adapters(model, gradients) as adapters:
        probe = _Probe(stock, np.array(sample, np.int32), adapters)
        examples = probe.examples(12, 5)
        expected = probe.stock_outcome(examples)
        for kind in [FusedPath, PackedPath] if has_block(model.config) else [PackedPath]:
            with _noting_failure(scorer.rejected, kind.name):
                fast = kind(model)
                probe.compare(probe.outcome(fast, examples, Thrift()), expected)
                scorer.fast = fast
                break
        if compiled and isinstance(scorer.fast, PackedPath):
            say("Compiling kernels. Later runs find them in the cache.")
            with _noting_failure(scorer.rejected, "compiled"):
                fast, thrift = type(scorer.fast)(model, compiled=True), Thrift(len(stock.layers))
                for examples in (probe.examples(90, 1), probe.examples(int(min(400, scorer.fast.longest)), 270)):
                    probe.compare(probe.outcome(fast, examples, thrift), probe.outcome(scorer.fast, examples, thrift))
                scorer.fast = fast
    return scorer


@contextmanager
def _noting_failure(rejected: list[str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever an unknown model or a compiler raises, a slower path remains
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0][:200]
        rejected.append(f"{name}: {reason}")


class _Probe:
    def __init__(self, stock: StockPath, sample: np.ndarray, adapters: list[Tensor]):
        self.stock, self.sample, self.adapters = stock, sample, adapters
        self.tolerance = TOLERANCE[stock.model.get_input_embeddings().weight.dtype]

    def examples(self, length: int, shared: int) -> list[Example]:
        random = np.random.default_rng(0)
        tokens = np.concatenate([self.sample, random.choice(self.sample, 2 * length)])
        other = np.concatenate([tokens[:shared], tokens[length:]])
        return [Example(ids[:length], np.arange(length) > 0) for ids in (tokens, other)]

    def stock_outcome(self, examples: list[Example]) -> Outcome:
        ids = torch.as_tensor(np.stack([example.ids for example in examples]), device=self.stock.device).long()
        with torch.set_grad_enabled(bool(self.adapters)):
            logits = self.stock.model(ids[:, :-1], use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None]).flatten()
            if self.adapters:
                (-logprobs.sum()).backward()
        return Outcome(logprobs.detach().cpu().numpy(), self._take_gradients())

    def outcome(self, path: StockPath, examples: list[Example], thrift: Thrift) -> Outcome:
        self._take_gradients()
        decoy = Example(np.array([0, 0, *self.sample[2:4]], np.int32), np.arange(4) > 0)  # it sorts first
        scorer, pack = Scorer(path, self.stock), build_pack([decoy, *examples])
        if isinstance(path, FusedPath) and not self.adapters:  # our own layer has no state to look for
            return Outcome(np.concatenate([logprobs for logprobs, _ in scorer.score(pack, thrift)[1:]]), [])
        pairs = pack.pair[len(decoy.targets) :]
        with _embedding_gradient(self.stock.model) as reached:
            logprobs = scorer.backward(pack, np.bincount(pairs, minlength=len(pack.rows)), thrift, False)
        if reached()[pack.rows[pack.pair[len(decoy.targets) - 1]]]:
            raise NotImplementedError("it carries state from one example to the next")
        return Outcome(logprobs.cpu().numpy()[pairs], self._take_gradients())

    def compare(self, got: Outcome, expected: Outcome) -> None:
        errors = [4 * np.linalg.norm(got.logprobs - expected.logprobs) / np.linalg.norm(expected.logprobs)]
        if self.adapters:
            torch._foreach_sub_(got.gradients, expected.gradients)
            errors.append(float(get_total_norm(got.gradients) / get_total_norm(expected.gradients)))
        if not np.max(errors) <= self.tolerance:
            raise NotImplementedError(f"its results differ by {np.max(errors):.1e}")

    def _take_gradients(self) -> list[Tensor]:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.adapters]
        for parameter in self.adapters:
            parameter.grad = None
        return gradients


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
