import pytest
import torch
from torch import nn

from qlora_kit.kernels.linear import Dropout, Factors, Projection, project

from formulas import agree


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_linear_with_adapters(dropout):
    bases = [nn.Linear(7, n, bias=n != 5).requires_grad_(False) for n in (3, 5, 4)]
    keys = torch.randint(-(2**31), 2**31, (3, 9), dtype=torch.int32) | 1

    def projections(a1, b1, a2, b2):
        masks = [Dropout(dropout, key[:7]) if dropout else None for key in keys]
        adapters = [(Factors(a1, b1, 2.0), masks[1]), (None, None), (Factors(a2, b2, 0.5), masks[2])]
        return [
            Projection(lambda _, b=b: b.weight, b.bias, *adapter) for b, adapter in zip(bases, adapters, strict=True)
        ]

    def reference(x, *adapters):
        outputs = []
        for base, p in zip(bases, projections(*adapters), strict=True):
            dropped = x * p.dropout.kept(keys[0]) / (1 - dropout) if p.dropout else x
            outputs.append(base(x) + (p.factors.scale * dropped @ p.factors.a.T @ p.factors.b.T if p.factors else 0))
        return torch.cat(outputs, 1)

    def ours(x, *adapters):
        return torch.cat(project(x, projections(*adapters), keys[0] if dropout else None), 1)

    assert agree(ours, reference, (9, 7), (2, 7), (3, 2), (3, 7), (4, 3))


def test_dropout_masks_look_independent():
    torch.manual_seed(0)
    rows, columns = (torch.randint(-(2**31), 2**31, (n,), dtype=torch.int32) | 1 for n in (4000, 300))
    kept = Dropout(0.1, columns).kept(rows).float()
    assert kept.mean() == pytest.approx(0.9, abs=0.002)
    assert (kept.T.corrcoef() - torch.eye(300)).abs().max() < 0.09  # chance alone gives about 0.07
