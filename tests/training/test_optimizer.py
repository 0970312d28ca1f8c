import math

import pytest
import torch

from qlora_kit.config import Train
from qlora_kit.training import optimizer
from qlora_kit.training.optimizer import learning_rate


def test_warmup_then_cosine():
    rates = [learning_rate(Train(learning_rate=1, warmup=0.2), step, 10) for step in range(1, 11)]
    assert rates == pytest.approx([0.5, 1, *((1 + math.cos(math.pi * n / 8)) / 2 for n in range(8))])


def test_the_optimizer_doesnt_wait_for_the_device(monkeypatch):
    monkeypatch.setattr("bitsandbytes.optim.optimizer.sync_gpu", lambda _: pytest.fail("it waited"))
    adamw = optimizer.Optimizer({"a": (weight := torch.nn.Parameter(torch.ones(3, 5)))}, "paged_adamw_32bit", 0)
    weight.grad += 1
    adamw.step(0.25)
    assert weight.flatten().tolist() == pytest.approx([0.75] * 15)


def test_all_of_the_optimizers_state_is_paged_also_after_a_resume(monkeypatch):
    made = []

    def managed(self, p, dtype):
        assert p.numel() >= 1e5  # bitsandbytes pages nothing smaller
        made.append(torch.zeros(p.shape, dtype=dtype))
        made[-1].is_paged, made[-1].page_deviceid, self.is_paged = True, 0, True
        return made[-1]

    monkeypatch.setattr(optimizer._AdamW.__base__, "get_state_buffer", managed)
    monkeypatch.setattr(optimizer, "_spare_pages", [])
    adamw = optimizer.Optimizer({"a": torch.nn.Parameter(torch.ones(3, 5))}, "paged_adamw_32bit", 0)
    adamw.restore({name: torch.ones_like(tensor) for name, tensor in adamw.state().items()})
    assert all(adamw.state()[name].is_paged for name in ("state1", "state2"))
    assert [float(buffer.min()) for buffer in made] == [1, 1]
