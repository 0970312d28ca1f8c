"""The verbs. Each checks its arguments first, and only then imports torch, which takes seconds."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from qlora_kit.config import ConfigLike, load_config

if TYPE_CHECKING:
    from qlora_kit.loaded import Loaded
    from qlora_kit.training.folder import Run
    from qlora_kit.training.inspection import Inspection
    from qlora_kit.training.memory import MemoryReport


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' load reports and bars speak of steps that the user didn't take. What matters in them is raised."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def train(config: ConfigLike, *overrides: str, restart: bool = False, base: Loaded | None = None) -> Run:
    """Fine-tune, or resume. `config` is a YAML file or a dict; `base`, from `load`, saves loading the model again."""
    checked = load_config(config, overrides)
    with _quiet():
        from qlora_kit.training import trainer

        return trainer.train(checked, restart, base, None)


def inspect(config: ConfigLike, *overrides: str) -> Inspection:
    """What will be learned. Loads no weights."""
    checked = load_config(config, overrides)
    with _quiet():
        import torch

        from qlora_kit.training.inspection import Inspection
        from qlora_kit.training.job import Job

        return Inspection(Job(checked, torch.device("cpu")))


def plan(config: ConfigLike, *overrides: str, device: str | None = None, processes: int = 1) -> MemoryReport:
    """Whether the job fits, and its memory by part. Loads no weights, and `device` need not be present."""
    checked = load_config(config, overrides)
    with _quiet():
        from qlora_kit.training import memory

        return memory.plan(checked, device, processes)


def load(
    model: str | os.PathLike[str] | Loaded,
    quantization: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    fp8_kernels: bool = False,
) -> Loaded:
    """A run, adapter or model in memory, as it was trained or stored, to pass to the other functions."""
    with _quiet():
        from qlora_kit.loaded import Loaded, Stored
        from qlora_kit.model.device import processes

        if isinstance(model, Loaded):
            return model
        return Stored(model, processes().device, quantization, dtype, trust_remote_code).load(fp8_kernels)
