"""Plain formulas under autograd, for the kernels to be compared with."""

import numpy as np
import torch

from tiny import error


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
