"""Recurrences and convolutions along a forest, against a token at a time along each example."""

import pytest
import torch
from torch.nn.functional import normalize, pad

from qlora_kit.backend import Cpu, backend_of
from qlora_kit.kernels.mixers import Forest
from qlora_kit.packing import build_pack, padded

import tiny


def token_by_token(q, k, v, g, beta=None):
    q, k = (x.repeat_interleave(2, 1) if beta is None else normalize(x, dim=2).repeat_interleave(2, 1) for x in (q, k))
    state, outputs = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for t in range(len(v)):
        state = state * g[t, :, None, None].exp()
        written = v[t] if beta is None else beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * written[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
    return torch.stack(outputs)


def compare(seed, ours, plain, make_inputs):
    pack = build_pack(tiny.forest(seed, longest=140))
    pack = padded(pack, len(pack) + 3, len(pack.rows))
    torch.manual_seed(seed)
    inputs = [x.requires_grad_() for x in make_inputs(len(pack))]
    y = ours(Forest(pack, backend_of("cpu")), *inputs)
    got = torch.cat([y[route] for route in pack.routes])
    expected = torch.cat([plain(*(x[route].double() for x in inputs)) for route in pack.routes])
    dy = torch.randn_like(got)
    pairs = zip(*([out, *torch.autograd.grad(out, inputs, dy.to(out.dtype))] for out in (got, expected)), strict=True)
    assert max(tiny.error(a.detach(), b.detach()) for a, b in pairs) < 5e-5


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [4, 5], ids=["scan", "delta rule"])
def test_recurrence(monkeypatch, seed, count):
    def inputs(rows):
        decay = -torch.rand(rows, 4) * torch.tensor([0.01, 0.1, 1, 4])
        return [*torch.randn(2, rows, 2, 8).clone(), torch.randn(rows, 4, 6), decay, torch.rand(rows, 4)][:count]

    monkeypatch.setattr(Cpu, "block_elements", 2 * 64 * 4 * 8)  # two chunks at a time
    compare(seed, Forest.recur, token_by_token, lambda rows: [x.clone() for x in inputs(rows)])


@pytest.mark.parametrize("seed", range(3))
def test_convolution(seed):
    layer = torch.nn.Conv1d(5, 5, 4, groups=5).requires_grad_(False)
    plain = lambda x: layer(pad(x.T.float(), (3, 0))).T  # noqa: E731
    compare(seed, lambda forest, x: forest.convolve(x, layer), plain, lambda rows: [torch.randn(rows, 5)])
