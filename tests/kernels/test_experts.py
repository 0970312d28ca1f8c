"""The routine for experts, against a loop over tokens."""

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from qlora_kit.backend import Cpu, backend_of
from qlora_kit.kernels.experts import Experts, Stacked, cut_into_batches, mix
from qlora_kit.kernels.linear import Factors
from qlora_kit.weights.stacks import PlainStack

COUNT, WIDTH, INNER, RANK = 7, 10, 6, 3


def activation(inner):
    return silu(inner[..., :INNER]) * inner[..., INNER:]


@pytest.mark.parametrize("at_a_time", [1, 3, 100])
@pytest.mark.parametrize("tokens", [1, 70])
def test_results_and_gradients(monkeypatch, at_a_time, tokens):
    monkeypatch.setattr(Cpu, "expert_elements", at_a_time * 2 * INNER * WIDTH)
    torch.manual_seed(0)
    x, weights = torch.randn(tokens, WIDTH).requires_grad_(), torch.rand(tokens, 2).requires_grad_()
    chosen = torch.multinomial(torch.tensor([9, 0, 1, 3, 0.2, 1, 5]).expand(tokens, -1), 2)
    stacks, parts, leaves = [torch.randn(COUNT, 2 * INNER, WIDTH), torch.randn(COUNT, WIDTH, INNER)], [], [x, weights]
    for stack in stacks:
        _, out, width = stack.shape
        leaves += [torch.randn(COUNT * RANK, width).requires_grad_(), torch.randn(out, RANK * COUNT).requires_grad_()]
        parts.append(Stacked(PlainStack(stack).opened, False, torch.randn(COUNT, out), Factors(*leaves[-2:], 0.5)))

    def project(side, expert, row):
        factors = parts[side].factors
        a, b = factors.a[expert * RANK : (expert + 1) * RANK], factors.b[:, expert::COUNT]
        return (stacks[side][expert] + 0.5 * b @ a) @ row + parts[side].bias[expert]

    expected = torch.stack(
        [
            sum(w * project(1, e, activation(project(0, e, row))) for e, w in zip(own.tolist(), ws, strict=True))
            for row, own, ws in zip(x, chosen, weights, strict=True)
        ]
    )
    upstream = torch.randn_like(expected)
    got = mix(x, chosen, weights, Experts(COUNT, 2 * INNER * WIDTH, parts[0], activation, parts[1]))
    got.backward(upstream)
    references = [expected, *torch.autograd.grad(expected, leaves, upstream)]
    for value, reference in zip([got, *(leaf.grad for leaf in leaves)], references, strict=True):
        assert (value - reference).norm() < 1e-5 * reference.norm()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batches_hold_every_token_with_little_padding(device):
    backend, rng = backend_of(device), np.random.default_rng(0)
    for _ in range(200):
        counts = sorted(np.ceil(rng.lognormal(5, 1, rng.integers(1, 130))).astype(int).tolist(), reverse=True)
        elements = 2 ** int(rng.integers(14, 26))
        batches = cut_into_batches(counts, elements, counts[0], backend)
        assert [count for batch in batches for count in counts[batch.experts]] == counts
        assert [batch.slots.start for batch in batches] == [0, *(batch.slots.stop for batch in batches[:-1])]
        for batch in batches:
            own, slots = counts[batch.experts], batch.slots.stop - batch.slots.start
            assert slots == len(own) * batch.rows and batch.rows >= max(own)
            assert len(own) == 1 or len(own) * elements <= backend.expert_elements
            assert slots <= 1.25 * (1.25 * sum(own) + 16 * len(own))
