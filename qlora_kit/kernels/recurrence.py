"""The gated delta rule and Mamba-2's scan, over a pack's chunks. Each head carries a matrix S from token to token:

    S <- exp(g) S          S <- S + k' u          y = q S

The scan writes u = v. The delta rule writes only what S gets wrong, u = beta (v - k S), and its q and k have length
one.

A chunk takes that in a few products. With G the running sum of g, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the
state that it starts from:

    y = exp(G) q S + (q k' * D) u
    e = v - exp(G) k S - (k k' * D, below the diagonal) u          u = beta e, so this is a triangular system for e
    S <- exp(G[-1]) S + (k D[-1])' u

The backward pass is written out, and keeps each chunk's S, e and the system's inverse. Outside, tensors are
[rows, heads, width]. q and k may have fewer heads than v, and g and beta have a width of one.
"""

from typing import Any

import torch
from torch import Tensor

from qlora_kit.backend import backend_of
from qlora_kit.kernels.chunks import Block

EPSILON = 1e-6  # of the squared lengths of q and k
# As a logarithm. Smaller factors change nothing, and products with them would be subnormal and slow.
LEAST_DECAY = -60.0


class _Chunks:
    """One block's, as a batch of [length, width] matrices. q and k are stacked, since the same products read both."""

    def __init__(self, block: Block, q: Tensor, k: Tensor, g: Tensor, beta: Tensor | None):
        heads, self.length = g.shape[1], block.rows.shape[1]
        self.readers, self.k = block.gather(q, heads), block.gather(k, heads)
        self.beta = None if beta is None else block.gather(beta, heads)
        if self.beta is not None:
            self.readers = torch.cat([self.readers, self.k], 1)
            self.shrink = torch.linalg.vector_norm(self.readers, dim=2, keepdim=True).square_().add_(EPSILON).rsqrt_()
            self.k = self.readers.mul_(self.shrink)[:, self.length :]
        total = block.gather(g, heads).cumsum(1)
        self.from_start = total.clamp(min=LEAST_DECAY).exp_()
        self.decay = (total - total.mT).clamp_(LEAST_DECAY, 0).exp_().tril_()
        self.to_end = self.decay[:, -1:].mT
        self.scores = self.readers @ self.k.mT
        self.halves(self.scores).mul_(self.decay[:, None])
        self.by_query, self.by_key = self.scores[:, : self.length], self.scores[:, self.length :]
        self.by_key.diagonal(dim1=1, dim2=2).zero_()

    def halves(self, x: Tensor) -> Tensor:
        """That of the queries, and in the delta rule that of the keys."""
        return x.unflatten(1, (-1, self.length))

    def forward(self, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """y, the state after the chunk, and what `backward` needs."""
        recalled = self.halves(self.readers @ state).mul_(self.from_start[:, None])
        u, kept = v, []
        if self.beta is not None:
            identity = torch.eye(self.length, device=v.device).expand_as(self.by_key)
            system = self.by_key * self.beta.mT
            inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
            errors = inverse @ v.sub_(recalled[:, 1])
            u, kept = errors * self.beta, [inverse, errors]
        y = (self.by_query @ u).add_(recalled[:, 0])
        return y, (self.k.mT @ (u * self.to_end)).addcmul_(state, self.from_start[:, -1:]), kept

    def backward(self, dy: Tensor, dafter: Tensor, state: Tensor, kept: list[Tensor]) -> list[Tensor]:
        """The gradients of the state before the chunk, q, k, v, g and beta. For the scan, `kept` is v."""
        du = (self.by_query.mT @ dy).addcmul_(self.k @ dafter, self.to_end)
        u, dv, dread, dbeta = kept[0], du, dy, []
        if self.beta is not None:
            inverse, errors = kept
            u, dv = errors * self.beta, inverse.mT @ (du * self.beta)
            dbeta = [du.sub_(self.by_key.mT @ dv).mul_(errors).sum(2, keepdim=True)]
            dread = torch.cat([dy, -dv], 1)
        dscores = dread @ u.mT
        by_pair = self.halves(dscores * self.scores).sum(1).tril_(-1)
        self.halves(dscores).mul_(self.decay[:, None])
        dscores[:, self.length :].diagonal(dim1=1, dim2=2).zero_()
        drecalled = (self.halves(dread) * self.from_start[:, None]).flatten(1, 2)
        dstate = (self.readers.mT @ drecalled).addcmul_(dafter, self.from_start[:, -1:])
        dreaders, dk = drecalled @ state.mT, (u * self.to_end) @ dafter.mT

        # A token's g scales what earlier tokens wrote, and the first state, for all that reads them from there on.
        read = self.halves(torch.linalg.vecdot(dreaders, self.readers)).sum(1) + by_pair.sum(2) - by_pair.sum(1)
        read[:, -1] += (state * dafter).sum((1, 2)) * self.from_start[:, -1, 0]
        dg = read.flip(1).cumsum(1).flip(1)
        dg[:, 1:] += torch.linalg.vecdot(dk, self.k)[:, :-1].cumsum(1)

        dreaders += dscores @ self.k
        dk += dscores.mT @ self.readers
        if self.beta is None:
            return [dstate, dreaders, dk, dv, dg[..., None]]
        dreaders[:, self.length :] += dk
        along = torch.linalg.vecdot(dreaders, self.readers)[..., None]  # a change of length does nothing
        dreaders.addcmul_(self.readers, along, value=-1).mul_(self.shrink)
        return [dstate, *dreaders.chunk(2, 1), dv, dg[..., None], *dbeta]


class Recur(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, levels: list[list[Block]], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None
    ) -> Tensor:
        y, heads, kept = torch.zeros_like(v, memory_format=torch.contiguous_format), v.shape[1], []
        narrow = torch.bfloat16 if v.dtype == torch.bfloat16 else torch.float32  # a state may outgrow float16
        states = v.new_zeros(1, heads, k.shape[2], v.shape[2], dtype=torch.float32)
        with backend_of(v.device).reading_factors_as(v.dtype):
            for level in levels:
                after = states.new_empty(level[-1].span.stop, *states.shape[1:])
                for block in level:
                    state = states.index_select(0, block.parents).flatten(0, 1)
                    part, end, own = _Chunks(block, q, k, g, beta).forward(block.gather(v, heads), state)
                    block.write(y, part)
                    after[block.span] = end.unflatten(0, (-1, heads))
                    kept += [x.to(narrow) for x in (state, *own)] if any(ctx.needs_input_grad) else []
                states = after
        ctx.levels = levels
        ctx.save_for_backward(q, k, v, g, beta, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        q, k, v, g, beta, *kept = ctx.saved_tensors
        totals = [x.new_zeros(x.shape) for x in (q, k, v, g, beta) if x is not None]
        heads, count = v.shape[1], 1 if beta is None else 3  # of the tensors that a block has kept
        counts = [1, *(level[-1].span.stop for level in ctx.levels)]
        dafter = v.new_zeros(counts.pop(), heads, k.shape[2], v.shape[2], dtype=torch.float32)
        with backend_of(v.device).reading_factors_as(v.dtype):
            for level in reversed(ctx.levels):
                dstates = dafter.new_zeros(counts.pop(), *dafter.shape[1:])
                for block in reversed(level):
                    state, *own = reversed([kept.pop().float() for _ in range(count)])
                    dstate, *parts = _Chunks(block, q, k, g, beta).backward(
                        block.read(dy), dafter[block.span].flatten(0, 1), state, own or [block.gather(v, heads)]
                    )
                    dstates.index_add_(0, block.parents, dstate.unflatten(0, (-1, heads)))
                    for total, part in zip(totals, parts, strict=True):
                        block.add_gradient(total, part)
                dafter = dstates
        return None, *totals, *[None] * (beta is None)
