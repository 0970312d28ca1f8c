import pytest
import torch
from torch import nn

from qlora_kit.kernels import head
from qlora_kit.kernels.elementwise import Kernels
from qlora_kit.kernels.linear import Projection

from formulas import agree
from tiny import error


@pytest.mark.parametrize("kind", [head.Head, head.FrozenHead])
@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.4, 1.5)])
def test_head_in_chunks(kind, scale, cap, monkeypatch):
    monkeypatch.setattr(head, "chunk_rows", lambda *_: 4)
    linear, wanted, sizes = nn.Linear(6, 11).requires_grad_(False), torch.randint(11, (13,)), []
    kernels = Kernels()
    inner, kernels.log_softmax_at = kernels.log_softmax_at, lambda z, *rest: sizes.append(len(z)) or inner(z, *rest)

    def reference(states):
        logits = linear(states) * scale
        return -nn.functional.cross_entropy((logits / cap).tanh() * cap if cap else logits, wanted, reduction="none")

    frozen = {"frozen": Projection(lambda _: linear.weight, linear.bias)} if kind is head.FrozenHead else {}
    ours = kind(linear, 11, kernels, scale, cap, **frozen)
    assert agree(lambda states: ours.logprobs(states, wanted, False), reference, (13, 6))
    assert error(ours.score(torch.ones(13, 6), wanted, False)[0], reference(torch.ones(13, 6))) < 1e-6
    assert max(sizes) <= 4


def test_a_wide_head_in_bfloat16():
    torch.manual_seed(0)
    logits, wanted = (4 * torch.randn(7, 300_000)).bfloat16(), torch.randint(300_000, (7,))  # blocks of three rows
    wanted[4] = logits[4].argmax()
    exact = logits.double().requires_grad_()
    losses = nn.functional.cross_entropy(exact, wanted, reduction="none")
    logprobs, is_top = Kernels().log_softmax_at(logits.clone(), wanted, 1, None, False)
    assert error(logprobs, -losses.detach()) < 1e-4 and is_top.tolist() == [row == 4 for row in range(7)]
    slope = Kernels().log_softmax_at(logits, wanted, 1, None, True)[1]
    assert error(slope, torch.autograd.grad(losses.sum(), exact)[0]) < 4e-3
