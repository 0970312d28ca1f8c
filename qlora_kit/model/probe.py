"""Which path to use: the fastest one that gives the stock model's answers, here, on this device.

Two short examples that share a prefix go through both, forward and backward, and each adapter matrix must get the same
gradient. In the pack, a third example lies before them and counts for nothing: if any gradient reaches it, the model
carries state from one example to the next.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.model.base import Base
from qlora_kit.model.block import has_block
from qlora_kit.model.device import without_cudnn_attention
from qlora_kit.model.linear import Projection, dense_weight
from qlora_kit.model.paths import FusedPath, PackedPath, StockPath
from qlora_kit.model.recompute import Thrift
from qlora_kit.model.scorer import Scorer
from qlora_kit.model.trial import Disagreement, falling_back
from qlora_kit.packing import Example, build_pack

# Natural text keeps rounding errors at their usual size.
TEXT = (
    "The old bridge over the river was closed for a week, so we took the ferry to the market instead. It left at six, "
    "and the crossing was calm. On the other side we bought bread, cheese and a basket of plums, and then sat on the "
    "harbour wall to watch the fishing boats come in. By noon the wind had turned, and everyone was glad to go home."
)
LENGTH, SHARED, SHORT_WINDOW = 24, 9, 4  # tokens
ADAPTER_SHARE = 0.05  # the size of a made-up adapter's BA, beside its layer's weights
COMPILE_FROM = 8e15  # tokens x weights: a million tokens through an 8B model


# Of the relative error in any one matrix's gradient, and a fifth of it for the log-probabilities. In bfloat16, two
# right implementations differ by 5% for a typical matrix of SmolLM2. With experts it is twice that, since rounding
# sends some tokens to other ones.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}
ATTEMPTS = 3


class Outcome(NamedTuple):
    logprobs: np.ndarray
    gradients: dict[str, Tensor]


def repays_compiling(base: Base, tokens: float) -> bool:
    """On CPU it never does: it needs a C++ compiler, and the matrix products leave it little to win."""
    weights = sum(parameter.numel() for parameter in base.skeleton.parameters())
    return base.device.type == "cuda" and float(tokens) * max(weights, 2e9) > COMPILE_FROM


def choose_path(model: nn.Module, sample: list[int], compiled: bool = False, gradients: bool = True) -> Scorer:
    """`sample` is the tokens of TEXT."""
    stock = StockPath(model)
    scorer = Scorer(stock, stock)
    if compiled:
        say("Compiling kernels. Later runs find them in the cache.")
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    with _made_up_adapters(model, gradients) as adapters:
        probe = _Probe(stock, np.array(sample, np.int32), adapters)
        for kind in [FusedPath, PackedPath] if has_block(model.config) else [PackedPath]:
            with falling_back(kind.name, scorer.rejected.append):
                fast = kind(model, compiled)
                try:
                    with _window_shortened(model, window):
                        probe.check(fast)
                except Disagreement as error:
                    if not window:
                        raise
                    probe.check(fast)  # it may be that the model has its window only in a mask, which we skip
                    fast.longest = min(fast.longest, window)
                    scorer.rejected.append(f"{kind.name} past its window of {window:,} tokens: {error}")
                scorer.fast = fast
                break
    return scorer


class _Probe:
    def __init__(self, stock: StockPath, sample: np.ndarray, adapters: dict[str, Tensor]):
        self.stock, self.sample, self.adapters = stock, sample, adapters
        has_experts = any(".experts." in name for name, _ in stock.model.named_parameters())
        self.tolerance = TOLERANCE[stock.dtype] * (2 if has_experts else 1)

    def check(self, path: StockPath) -> None:
        """On one text, rounding can upset a few matrices by chance. A fault upsets the same ones on every text."""
        suspects: dict[str, float] | None = None
        for attempt in range(ATTEMPTS):
            examples = self._examples(attempt)
            expected = self._stock_outcome(examples)
            found = self._differences(self._outcome(path, examples), expected)
            suspects = {what: error for what, error in found.items() if suspects is None or what in suspects}
            if not suspects:
                return
        assert suspects
        what, error = next(iter(suspects.items()))
        raise Disagreement(f"{what} differs by {error:.1%}")

    def _examples(self, attempt: int) -> list[Example]:
        tokens = np.resize(np.roll(self.sample, -attempt * LENGTH), 2 * LENGTH)
        first = tokens[:LENGTH]
        second = np.concatenate([first[:SHARED], tokens[LENGTH + SHARED :]])
        return [Example(ids, np.arange(LENGTH) > 0) for ids in (first, second)]

    def _stock_outcome(self, examples: list[Example]) -> Outcome:
        self._take_gradients()
        ids = torch.as_tensor(np.stack([example.ids for example in examples]), device=self.stock.device).long()
        with torch.set_grad_enabled(bool(self.adapters)), without_cudnn_attention():
            logits = self.stock.model(ids[:, :-1], use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None]).flatten()
            if self.adapters:
                (-logprobs.sum()).backward()
        outcome = Outcome(logprobs.detach().cpu().numpy(), self._take_gradients())
        if self.stock.dtype == torch.float16 and not np.isfinite(outcome.logprobs).all():
            raise UserError("This model overflows in float16. Set quantization.compute_dtype, or --dtype, to float32.")
        return outcome

    def _outcome(self, path: StockPath, examples: list[Example]) -> Outcome:
        self._take_gradients()
        decoy = Example(np.array([0, 0, *self.sample[2:4]], np.int32), np.arange(4) > 0)  # it sorts first
        scorer, pack = Scorer(path, self.stock), build_pack([decoy, *examples])
        if path.compiled or (isinstance(path, FusedPath) and not self.adapters):
            scores = scorer.score(pack, Thrift())  # so that validation finds its kernels compiled
            if not self.adapters:  # and our own layer has no state to look for
                return Outcome(np.concatenate([logprobs for logprobs, _ in scores[1:]]), {})
        decoy_pairs, *example_pairs = pack.per_example(np.arange(len(pack.rows)))
        pairs = np.concatenate(example_pairs)
        with _embedding_gradient(self.stock.model) as reached:
            logprobs = scorer.backward(pack, np.bincount(pairs, minlength=len(pack.rows)), Thrift(), False)
        last_row_of_decoy = pack.rows[decoy_pairs[-1]]
        if reached()[last_row_of_decoy]:
            raise NotImplementedError("it carries state from one example to the next")
        return Outcome(logprobs.cpu().numpy()[pairs], self._take_gradients())

    def _differences(self, got: Outcome, expected: Outcome) -> dict[str, float]:
        """The relative error of each thing that is off by more than the tolerance."""
        found = {}
        error, size = np.linalg.norm(got.logprobs - expected.logprobs), np.linalg.norm(expected.logprobs)
        if not error <= self.tolerance / 5 * size:
            found["its output"] = float(error / size)
        if self.adapters:
            norms = [
                torch.stack([(got.gradients[name] - g).norm(), g.norm()]) for name, g in expected.gradients.items()
            ]
            errors, sizes = torch.stack(norms).cpu().numpy().T
            sizes = np.maximum(sizes, 0.05 * np.median(sizes))  # a gradient that is nearly zero is mostly rounding
            for name, error, size in zip(self.adapters, errors, sizes, strict=True):
                if not error <= self.tolerance * size:
                    found[f"the gradient of {name.removesuffix('.default.weight')}"] = float(error / size)
        return found

    def _take_gradients(self) -> dict[str, Tensor]:
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.adapters.items()}
        for parameter in self.adapters.values():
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
def _window_shortened(model: nn.Module, window: int | None) -> Iterator[None]:
    """A real window is far longer than the probe's examples. The config has it, and some layers keep a copy."""
    holders: list[Any] = [model.config.get_text_config(), *model.modules()]
    with ExitStack() as stack:
        for holder in holders:
            if window and vars(holder).get("sliding_window") == window:
                stack.callback(setattr, holder, "sliding_window", window)
                holder.sliding_window = min(window, SHORT_WINDOW)
        yield


@contextmanager
def _made_up_adapters(model: nn.Module, wanted: bool) -> Iterator[dict[str, Tensor]]:
    """A new adapter's B is zero, which would hide any fault in how adapters are applied, and all of A's gradient."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer) and "default" in module.lora_B]
    blank = [layer for layer in layers if wanted and not layer.lora_B["default"].weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for layer in blank:
            a, b = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
            b.copy_(torch.randn(b.shape, generator=generator))
            if Projection.supports(layer.base_layer):
                weight = dense_weight(layer.base_layer, model.dtype).norm()
                b *= ADAPTER_SHARE * weight / (layer.scaling["default"] * a.norm() * len(b) ** 0.5)
            else:
                b *= 0.002
        yield {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad and wanted}
    finally:
        for layer in blank:
            layer.lora_B["default"].weight.data.zero_()
        model.zero_grad()
