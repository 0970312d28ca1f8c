"""MODEL, as the commands take it: a run folder, an adapter, a model folder or a hub id."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from peft import PeftModel
from torch import nn

from qlora_kit.config import Quantization
from qlora_kit.console import say
from qlora_kit.data.chat import ChatFormat
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo, find_repo
from qlora_kit.model.adapter import load_adapter, read_config
from qlora_kit.model.base import Base
from qlora_kit.model.device import free_memory
from qlora_kit.model.footprint import Footprint
from qlora_kit.model.heap import reusing_memory
from qlora_kit.model.loading import load_model
from qlora_kit.model.plan import Plan
from qlora_kit.model.probe import TEXT, choose_path
from qlora_kit.model.scorer import Scorer
from qlora_kit.record import Record, find_adapter


@dataclass(repr=False)
class Stored:
    """A model that has been found and checked, but whose weights are not loaded."""

    base: Base
    chat: ChatFormat
    adapter: Repo | None
    record: Record | None
    run: Path | None

    @staticmethod
    def find(
        name: str | os.PathLike[str],
        device: torch.device,
        quantization: str | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
    ) -> "Stored":
        """As it was trained or stored, unless `quantization` says otherwise. `dtype` defaults to the device's."""
        repo, folder = find_adapter(os.fspath(name), trust_remote_code), Path(name).expanduser()
        record, adapter = Record.read(repo), None if repo.file("config.json") else repo
        settings, origin = Quantization(type="none"), repo
        if adapter:
            config = read_config(adapter)
            base, revision = (
                (record.base, record.revision) if record else (config.base_model_name_or_path, config.revision)
            )
            if not base:
                raise UserError(f"The adapter '{name}' doesn't name its base model in adapter_config.json.")
            origin, settings = find_repo(base, revision, trust_remote_code), record.quantization if record else settings
        trained_in = record.quantization.compute_dtype if adapter and record else None
        changes = {"type": quantization or settings.type, "compute_dtype": dtype or "auto"}
        found = Base(origin, Quantization.model_validate(settings.model_dump() | changes), device, trained_in)
        if adapter and record and found.fingerprint != record.fingerprint:
            raise UserError(f"The base model {record.base} has changed since '{name}' was trained on it. Restore it.")
        chat = ChatFormat(repo if repo.file("tokenizer_config.json") else origin)
        return Stored(found, chat, adapter, record, folder if (folder / "run.json").is_file() else None)

    @property
    def system(self) -> str | None:
        """The system prompt that it was trained with."""
        return self.record.system if self.record else None

    def origin(self) -> Record:
        """Its record, or for another trainer's adapter one made now."""
        return self.record or Record.of(self.base)

    def on(self, device: str, dtype: str) -> "Stored":
        settings = self.base.quantization.model_copy(update={"compute_dtype": dtype})
        trained_in = self.record.quantization.compute_dtype if self.record else None
        base = Base(self.base.repo, settings, torch.device(device), trained_in)
        return Stored(base, self.chat, self.adapter, self.record, self.run)

    def load(self, fp8_kernels: bool = False) -> "Loaded":
        if fp8_kernels and not (self.base.format.name == "FP8" and self.base.quantization.type == "none"):
            raise UserError("--fp8-kernels is for a checkpoint that is stored in FP8 and loaded as stored.")
        if fp8_kernels and not (self.base.device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)):
            raise UserError("--fp8-kernels needs a GPU of compute capability 8.9 or more, such as an L4 or H100.")
        model = load_model(self.base, fp8_kernels)
        return self.holding(model, load_adapter(model, self.base, self.adapter) if self.adapter else None)

    def holding(self, model: nn.Module, adapted: PeftModel | None) -> "Loaded":
        return Loaded(self.base, self.chat, self.adapter, self.record, self.run, model, adapted)


@dataclass(repr=False)
class Loaded(Stored):
    """A model in memory. Every function that takes a model's name takes one of these too."""

    model: nn.Module  # transformers' model, with the adapter's layers in it
    adapted: PeftModel | None
    _scoring: tuple[Scorer, Plan] | None = None

    def load(self, fp8_kernels: bool = False) -> "Loaded":
        return self

    def scoring(self) -> tuple[Scorer, Plan]:
        if not self._scoring:
            with reusing_memory(self.base.device):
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
        have, want = ((b.repo.name, b.repo.revision, b.quantization.model_dump()) for b in (self.base, wanted))
        if self.adapted or have != want:
            raise UserError(f"`base` must be the config's model without an adapter: {want}. It is {have}.")
        self._scoring = None
        return self.model
