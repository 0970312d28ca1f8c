"""PyTorch's two variable-length attention operators for CPU tensors, written from their documented behaviour.

They are registered under the real operators, so a call must fit the real schema.
"""

from functools import cache
from itertools import pairwise

import torch


def sequences(q, k, query_starts, key_starts, most_queries, most_keys, scale, keys_before):
    """Each one's queries, keys and masked scores. `k` has a head for each of q's."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query_starts[-1] == len(q) and most_queries <= len(q) and most_keys <= len(k)
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        assert b - a <= most_queries and d - c <= most_keys
        distance = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        hidden = (distance < 0) | (distance > keys_before if keys_before >= 0 else False)
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale
        yield slice(a, b), slice(c, d), scores.masked_fill(hidden, -torch.inf)


def widened(*tensors):
    return [x.float().repeat_interleave(tensors[0].shape[1] // x.shape[1], 1) for x in tensors]


def attend(q, k, v, *settings):
    dtype, (q, k, v) = q.dtype, widened(q, k, v)
    parts = list(sequences(q, k, *settings))
    y = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys]) for _, keys, scores in parts])
    return y.to(dtype), torch.cat([scores.logsumexp(-1) for _, _, scores in parts], 1)


def gradients(dy, qkv, y, logsumexp, *settings):
    """Like the real kernels, it takes the weights' sums from the forward pass."""
    (dy, q, k, v), scale = widened(dy, *qkv), settings[-2]
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))  # the kernels leave unused keys unwritten
    for rows, keys, scores in sequences(q, k, *settings):
        p = (scores - logsumexp[:, rows, None]).exp()
        dp = torch.einsum("qhd,khd->hqk", dy[rows], v[keys])
        dscores = scale * p * (dp - (dy[rows] * y[rows]).sum(-1).T[..., None])
        dq[rows], dk[keys] = (
            torch.einsum("hqk,khd->qhd", dscores, k[keys]),
            torch.einsum("hqk,qhd->khd", dscores, q[rows]),
        )
        dv[keys] = torch.einsum("hqk,qhd->khd", p, dy[rows])
    return tuple(dx.unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype) for dx, x in zip((dq, dk, dv), qkv, strict=True))


def flash(q, k, v, qs, ks, mq, mk, dropout, is_causal, debug, *, scale, window_size_left, window_size_right):
    assert (dropout, is_causal, window_size_right) == (0, True, 0) and mq > 1
    return *attend(q, k, v, qs, ks, mq, mk, scale, window_size_left), *(torch.empty(1) for _ in range(3))


def flash_backward(dy, q, k, v, y, lse, qs, ks, mq, mk, dropout, is_causal, rng, unused, *, scale, **window):
    assert (dropout, is_causal, y.shape) == (0, True, dy.shape)
    return gradients(dy, (q, k, v), y, lse, qs, ks, mq, mk, scale, window["window_size_left"])


def efficient(q, k, v, bias, qs, ks, mq, mk, dropout, mask_type, wants_lse, *, scale):
    assert (bias, dropout, mask_type, wants_lse, len(q), q.shape[2]) == (None, 0, 2, True, 1, k.shape[2])
    y, logsumexp = attend(q[0], k[0], v[0], qs, ks, mq, mk, scale, -1)
    return y[None], logsumexp, torch.empty(1), torch.empty(1), mq, mk


def efficient_backward(dy, q, k, v, bias, y, qs, ks, mq, mk, lse, dropout, seed, offset, mask_type, dbias, *, scale):
    assert (bias, dropout, mask_type, y.shape, q.shape[2]) == (None, 0, 2, dy.shape, k.shape[2])
    return *(
        dx[None] for dx in gradients(dy[0], (q[0], k[0], v[0]), y[0], lse, qs, ks, mq, mk, scale, -1)
    ), torch.empty(0)


@cache
def register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", flash, "CPU")
    library.impl("_flash_attention_backward", flash_backward, "CPU")
    library.impl("_efficient_attention_forward", efficient, "CPU")
    library.impl("_efficient_attention_backward", efficient_backward, "CPU")
    return library
