"""Which path to use: the fastest one that gives the stock model's answers, here, on this device.

Two short examples that share a prefix go through both, forward and backward, and each adapter matrix must get the same
gradient. In the pack, a third example lies before them and counts for nothing: if any gradient reaches it, the model
carries state from one example to the next.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qlora_kit.adapters.applying import dropout_rate
from qlora_kit.backend import is_out_of_memory
from qlora_kit.console import say
from qlora_kit.engine.anatomy import Anatomy, anatomy_of, ending_of
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.engine.memory.recomputation import Recomputation
from qlora_kit.engine.packed import PackedPath
from qlora_kit.engine.padded import PaddedPath
from qlora_kit.engine.paths import Path
from qlora_kit.engine.revealing import attention_softened, made_up_adapters, window_shortened
from qlora_kit.engine.standins import CHUNKED, SLIDING
from qlora_kit.engine.stock import StockPath
from qlora_kit.errors import UserError
from qlora_kit.kernels.attention import without_cudnn
from qlora_kit.kernels.trial import Disagreement, falling_back
from qlora_kit.packing import Example, build_pack
from qlora_kit.weights.base import Base

# Natural text keeps rounding errors at their usual size.
TEXT = (
    "The old bridge over the river was closed for a week, so we took the ferry to the market instead. It left at six, "
    "and the crossing was calm. On the other side we bought bread, cheese and a basket of plums, and then sat on the "
    "harbour wall to watch the fishing boats come in. By noon the wind had turned, and everyone was glad to go home."
)
LENGTH, SHARED, UNLEARNED = 24, 9, 3  # tokens


# Of the relative error in any one matrix's gradient, and a fifth of it for the log-probabilities. In bfloat16, two
# right implementations differ by 5% for a typical matrix of SmolLM2. With experts it is twice that, since rounding
# sends some tokens to other ones.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}
ATTEMPTS = 3


class Outcome(NamedTuple):
    logprobs: np.ndarray
    gradients: dict[str, Tensor]


@dataclass
class Choice:
    fast: Path  # which is the stock path if no other is right
    stock: Path
    rejected: list[str] = field(default_factory=list)  # why each faster path is not in use

    def __str__(self) -> str:
        return "; not ".join([self.fast.name, *self.rejected])


def choose_path(model: nn.Module, base: Base, tokenizer: Any, budget: Budget) -> Choice:
    stock, anatomy = StockPath(model, base), anatomy_of(base)
    choice = Choice(stock, stock)
    if budget.repays_compiling:
        say("Compiling kernels. Later runs find them in the cache.")

    def packed(parts: Anatomy) -> Path:
        return PackedPath(model, base, parts, ending_of(model, base), budget.repays_compiling)

    candidates: dict[str, Callable[[], Path]] = {
        "with shortcuts": partial(packed, anatomy),
        "with our attention": partial(packed, anatomy.without_shortcuts()),
        "packed": lambda: PaddedPath(model, base, ending_of(model, base)),
    }
    if anatomy == anatomy.without_shortcuts():
        del candidates["with shortcuts"]
    if anatomy.misfit:
        choice.rejected.append(f"with our attention: {anatomy.misfit}")
        candidates = {"packed": candidates["packed"]}
    with made_up_adapters(model, budget.needs_gradients) as adapters, attention_softened(model):
        probe = _Probe(model, base, np.array(tokenizer(TEXT).input_ids, np.int32), adapters)
        for name, make_path in candidates.items():
            with falling_back(name, choice.rejected.append):
                path = make_path()
                limits = probe.admit(path)
                if budget.repays_compiling:  # so that validation finds its kernels compiled too
                    path.score(build_pack(probe.examples(0)), Recomputation())
                return Choice(path, stock, choice.rejected[-1:] + limits)
        probe.stock_outcome(0)  # if that is what fails, no path can work
    return Choice(stock, stock, choice.rejected[-1:])


class _Probe:
    def __init__(self, model: nn.Module, base: Base, text: np.ndarray, adapters: dict[str, Tensor]):
        self.model, self.base, self.text, self.adapters = model, base, text, adapters
        self.tolerance = TOLERANCE[base.dtype] * (2 if base.has_experts else 1)

    def admit(self, path: Path) -> list[str]:
        """Raises if the path is wrong. If it is right only for short examples, limits it to those, and says why."""
        sizes = {setting: getattr(self.base.text_config, setting, None) for setting in (SLIDING, CHUNKED)}
        window = min(filter(None, sizes.values()), default=None)
        if any(map(dropout_rate, self.model.modules())):
            self._outcome(path, self.examples(0), dropout=True)
        try:
            with (
                window_shortened(self.model, SLIDING, sizes[SLIDING]),
                window_shortened(self.model, CHUNKED, sizes[CHUNKED]),
            ):
                self._check(path)
        except Disagreement as error:
            if not window:
                raise
            self._check(path)  # it may be that the model has its window only in a mask, which we skip
            path.longest = min(path.longest, window)
            return [f"packed past its window of {window:,} tokens: {error}"]
        return []

    def _check(self, path: Path) -> None:
        """On one text, rounding can upset a few matrices by chance. A fault upsets the same ones on every text."""
        suspects: dict[str, float] = {}
        for attempt in range(ATTEMPTS):
            examples = self.examples(attempt)
            expected = self.stock_outcome(attempt)
            found = self._differences(self._outcome(path, examples), expected)
            suspects = {what: error for what, error in found.items() if attempt == 0 or what in suspects}
            if not suspects:
                return
        what, error = next(iter(suspects.items()))
        raise Disagreement(f"{what} differs by {error:.1%}")

    def examples(self, attempt: int) -> list[Example]:
        """Two of one length, from another part of the text for each attempt."""
        tokens = np.resize(np.roll(self.text, -attempt * LENGTH), 2 * LENGTH)
        first = tokens[:LENGTH]
        second = np.concatenate([first[:SHARED], tokens[LENGTH + SHARED :]])
        return [Example(ids, np.arange(LENGTH) >= UNLEARNED) for ids in (first, second)]

    def stock_outcome(self, attempt: int) -> Outcome:
        """Raises UserError if the model by itself is unfit."""
        try:
            outcome, drift = self._run_stock(self.examples(attempt))
        except Exception as error:  # an unknown model may raise anything
            if is_out_of_memory(error):
                raise
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
            raise UserError(f"transformers can't run '{self.base.repo.name}' on text alone. {reason}") from error
        if not np.isfinite(outcome.logprobs).all() and self.base.dtype == torch.float16:
            raise UserError("This model overflows in float16. Set quantization.compute_dtype, or --dtype, to float32.")
        if not np.isfinite(outcome.logprobs).all():
            raise UserError(f"'{self.base.repo.name}' gives numbers that aren't finite for plain text.")
        if drift:
            raise UserError(f"'{self.base.repo.name}' is not a causal language model: its tokens see later ones.")
        return outcome

    def _run_stock(self, examples: list[Example]) -> tuple[Outcome, bool]:
        """With whether the two examples' predictions differ where their tokens don't yet."""
        self._take_gradients()
        ids = self.base.backend.upload(np.stack([example.ids for example in examples])).long()
        inputs, targets = ids[:, :-1], ids[:, UNLEARNED:]
        with torch.set_grad_enabled(bool(self.adapters)), without_cudnn():
            logits = self.model(input_ids=inputs, use_cache=False).logits
            logits = logits[:, UNLEARNED - 1 :]  # a row predicts the next token
            logprobs = logits.float().log_softmax(-1).gather(2, targets[..., None]).flatten()
            if self.adapters:
                logprobs.sum().backward()
        one, other = logits.detach()[:, : SHARED - UNLEARNED + 1].float().softmax(-1)
        drifts = (one - other).norm().item() > self.tolerance / 5 * one.norm().item()
        return Outcome(logprobs.detach().cpu().numpy(), self._take_gradients()), drifts

    def _outcome(self, path: Path, examples: list[Example], dropout: bool = False) -> Outcome:
        self._take_gradients()
        filler = np.resize(self.text[2:], LENGTH if path.pads else 2)  # if long, the others get padding
        ids = np.array([0, 0, *filler], np.int32)
        decoy = Example(ids, np.arange(len(ids)) > 0)  # its zeros put it first
        pack = build_pack([decoy, *examples])
        pairs_of_decoy, *pairs_of_examples = pack.per_example(np.arange(len(pack.rows)))
        pairs = np.concatenate(pairs_of_examples)
        times_learned = path.backend.upload(np.bincount(pairs, minlength=len(pack.rows)).astype(np.float32))
        work = path.work(pack, Recomputation(), dropout)
        with (
            _embedding_gradient(self.model) as reached,
            path.logprobs(work, path.upload(path.arrays(work))) as logprobs,
        ):
            logprobs.backward(times_learned)
        last_row_of_decoy = pack.rows[pairs_of_decoy[-1]]
        if not isinstance(path, PaddedPath) and reached()[last_row_of_decoy]:
            raise NotImplementedError("it carries state from one example to the next")
        return Outcome(logprobs.detach().cpu().numpy()[pairs], self._take_gradients())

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
