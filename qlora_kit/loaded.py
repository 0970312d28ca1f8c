"""MODEL, as the commands take it: a run folder, an adapter, a model folder or a hub id."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from peft import PeftModel
from torch import nn

from qlora_kit.config import Quantization
from qlora_kit.console import say
from qlora_kit.data.chat import ChatFormat
from qlora_kit.errors import UserError
from qlora_kit.hub import find_repo
from qlora_kit.model.adapter import load_adapter, read_config
from qlora_kit.model.base import Base
from qlora_kit.model.device import free_memory
from qlora_kit.model.footprint import Footprint
from qlora_kit.model.loading import load_model
from qlora_kit.model.plan import Plan
from qlora_kit.model.probe import TEXT, choose_path
from qlora_kit.model.scorer import Scorer
from qlora_kit.record import Record, find_adapter


class Stored:
    """A model that has been found and checked, but whose weights are not loaded."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        device: torch.device,
        quantization: str | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
    ):
        name = os.fspath(name)
        repo = find_adapter(name, trust_remote_code)
        self.run = Path(name).expanduser() if Path(name, "run.json").expanduser().is_file() else None
        self.record = record = Record.read(repo)
        self.adapter = None if repo.file("config.json") else repo
        settings, origin = Quantization(type="none"), repo
        if self.adapter:
            config = read_config(repo)
            base, revision = (
                (record.base, record.revision) if record else (config.base_model_name_or_path, config.revision)
            )
            if not base:
                raise UserError(f"The adapter '{name}' doesn't name its base model in adapter_config.json.")
            origin, settings = find_repo(base, revision, trust_remote_code), record.quantization if record else settings
        changes = {"type": quantization or settings.type, "compute_dtype": dtype or "auto"}
        self.base = Base(origin, Quantization.model_validate(settings.model_dump() | changes), device)
        if self.adapter and record and self.base.fingerprint != record.fingerprint:
            raise UserError(f"The base model {record.base} has changed since '{name}' was trained on it. Restore it.")
        self.chat = ChatFormat(repo if repo.file("tokenizer_config.json") else origin)

    def load(self, fp8_kernels: bool = False) -> "Loaded":
        if fp8_kernels and not (self.base.format.name == "FP8" and self.base.quantization.type == "none"):
            raise UserError("--fp8-kernels is for a checkpoint that is stored in FP8 and loaded as stored.")
        if fp8_kernels and not (self.base.device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)):
            raise UserError("--fp8-kernels needs a GPU of compute capability 8.9 or more, such as an L4 or H100.")
        model = load_model(self.base, fp8_kernels)
        adapted = load_adapter(model, self.base, self.adapter) if self.adapter else None
        return Loaded(self.base, model, adapted, self.chat, self.record.system if self.record else None, self.run)


@dataclass(repr=False)
class Loaded:
    """A model in memory. Every function that takes a model's name takes one of these too."""

    base: Base
    model: nn.Module  # transformers' model, with the adapter's layers in it
    adapted: PeftModel | None
    chat: ChatFormat
    system: str | None  # the system prompt that it was trained with
    run: Path | None
    _scoring: tuple[Scorer, Plan] | None = field(default=None, init=False)

    def scoring(self) -> tuple[Scorer, Plan]:
        if not self._scoring:
            scorer = choose_path(self.model, self.chat.tokenizer(TEXT).input_ids, gradients=False)
            if scorer.fast is scorer.stock:
                say(f"Scoring one example at a time on the stock path; not {scorer.rejected[-1]}.")
            footprint = replace(Footprint.of(self.base, scorer.fast.name, 0), layers=1)  # nothing is kept for backward
            self._scoring = scorer, Plan(footprint, int(0.7 * free_memory(self.base.device)), scorer.fast.longest)
        return self._scoring

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        assert self.adapted
        tuned, self._scoring = self._scoring, None
        try:
            with self.adapted.disable_adapter():
                yield
        finally:
            self._scoring = tuned

    def lend(self, wanted: Base) -> nn.Module:
        """The weights, for a training run that would have loaded the same."""
        have, want = ((base.repo.name, base.repo.revision, base.quantization) for base in (self.base, wanted))
        if self.adapted or (*have[:2], have[2].model_dump()) != (*want[:2], want[2].model_dump()):
            raise UserError(f"`base` must be the config's model without an adapter: {want}. It is {have}.")
        self._scoring = None
        return self.model
