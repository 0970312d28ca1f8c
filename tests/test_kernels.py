"""Each kernel against its plain formula under autograd, forward and backward, on awkward shapes."""

import numpy as np
import pytest
import torch
from torch import nn

from qlora_kit.model import head, tiles
from qlora_kit.model.kernels import Kernels, Norm, Rotate, SwiGLU
from qlora_kit.model.linear import Projection, project
from qlora_kit.packing import build_pack

from tiny import error, forest

CPU = torch.device("cpu")


def agree(function, reference, *shapes, device="cpu"):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    got, expected = function(*inputs), reference(*inputs)
    upstream = torch.randn_like(expected)
    results = []
    for y in (got, expected):
        y.backward(upstream)
        results.append([y, *(x.grad for x in inputs)])
        for x in inputs:
            x.grad = None
    return max(error(a.detach(), b.detach()) for a, b in zip(*results, strict=True)) < 1e-5


def dense_mask(pack, window):
    rows = np.arange(len(pack))
    mask = (rows <= rows[:, None]) & (rows[:, None] < pack.subtree_end)
    return mask & (pack.positions[:, None] - pack.positions < window) if window else mask


def dense_attention(pack, window, cap):
    def attend(q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * 0.3
        scores = (scores / cap).tanh() * cap if cap else scores
        hidden = ~torch.tensor(dense_mask(pack, window), device=q.device)
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)

    return attend


def test_norm():
    weight = torch.randn(7)
    assert agree(lambda x: Norm.apply(x, weight, 0.1), lambda x: torch.rms_norm(x, [7], weight, 0.1), (5, 3, 7))


def test_rope():
    angles = torch.randn(5, 1, 3)

    def reference(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    assert agree(lambda x: Rotate.apply(Kernels(), x, angles.cos().repeat(1, 1, 2), angles.sin()), reference, (5, 2, 6))


def test_swiglu():
    assert agree(lambda g, u: SwiGLU.apply(Kernels(), g, u), lambda g, u: g * g.sigmoid() * u, (5, 7), (5, 7))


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

    ours = kind(linear, 11, kernels, scale, cap)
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


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_linear_with_adapters(dropout):
    bases = [nn.Linear(7, n, bias=n != 5).requires_grad_(False) for n in (3, 5, 4)]
    keys = torch.randint(-(2**31), 2**31, (3, 9), dtype=torch.int32) | 1

    def projections(a1, b1, a2, b2):
        first = Projection(bases[0], a1, b1, 2.0, dropout, keys[1, :7])
        return [first, Projection(bases[1]), Projection(bases[2], a2, b2, 0.5, dropout, keys[2, :7])]

    def reference(x, *adapters):
        outputs = []
        for p in projections(*adapters):
            dropped = x * p.kept(keys[0]) / (1 - dropout) if p.dropout else x
            outputs.append(p.base(x) + (0 if p.a is None else p.scale * dropped @ p.a.T @ p.b.T))
        return torch.cat(outputs, 1)

    def ours(x, *adapters):
        return torch.cat(project(x, projections(*adapters), keys[0] if dropout else None), 1)

    assert agree(ours, reference, (9, 7), (2, 7), (3, 2), (3, 7), (4, 3))


def test_dropout_masks_look_independent():
    torch.manual_seed(0)
    rows, columns = (torch.randint(-(2**31), 2**31, (n,), dtype=torch.int32) | 1 for n in (4000, 300))
    kept = Projection(None, dropout=0.1, column_keys=columns).kept(rows).float()
    assert kept.mean() == pytest.approx(0.9, abs=0.002)
    assert (kept.T.corrcoef() - torch.eye(300)).abs().max() < 0.09  # chance alone gives about 0.07


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("window", "cap"), [(None, None), (9, 1.5), (9, None)])
def test_tiled_attention(seed, window, cap):
    pack = build_pack(forest(seed, count=9, longest=10 + 50 * seed))
    tiled, n = tiles.TiledAttention(pack, CPU), len(pack)
    assert agree(
        lambda *x: tiled(*x, 0.3, window, cap), dense_attention(pack, window, cap), (n, 6, 8), (n, 2, 8), (n, 2, 8)
    )


def test_attention_in_bfloat16_keeps_its_scores_in_float32():
    """Keys with a large bias, as Qwen2's have. The scores reach the hundreds, where bfloat16's steps are 1 or more."""
    torch.manual_seed(0)
    pack, before = build_pack(forest(0, count=9, longest=200)), torch.backends.mkldnn.matmul.fp32_precision
    q, k, v = (torch.randn(len(pack), heads, 32) for heads in (6, 2, 2))
    q, k, v = (x.bfloat16() for x in (q, k + 100, v))
    got = tiles.TiledAttention(pack, CPU)(q, k, v, 0.25, None, None)
    assert error(got, dense_attention(pack, None, None)(q.double() * (0.25 / 0.3), k.double(), v.double())) < 0.01
    assert torch.backends.mkldnn.matmul.fp32_precision == before
