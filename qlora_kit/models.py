"""MODEL, as the commands take it: a run folder, a checkpoint, an adapter, a model folder or a hub id."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import nn

from qlora_kit.adapters.attaching import WEIGHTS, load_adapter, read_config, without_adapter
from qlora_kit.backend import Backend
from qlora_kit.checksums import checksum
from qlora_kit.config import Quantization
from qlora_kit.data.chat import ChatFormat
from qlora_kit.engine.engine import Engine
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo
from qlora_kit.runs.finding import find_model, run_of
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.base import Base
from qlora_kit.weights.calibrated import codes_of
from qlora_kit.weights.finding import find_weights
from qlora_kit.weights.loading import load_model
from qlora_kit.weights.supplier import Supplier


@dataclass(repr=False)
class ModelSource:
    """A model that has been found and checked, but whose weights are not loaded."""

    base: Base
    chat: ChatFormat
    adapter: Repo | None
    provenance: Provenance | None
    run: Path | None

    @staticmethod
    def find(
        name: str | os.PathLike[str],
        backend: Backend,
        quantization: str | None = None,
        dtype: str | None = None,
        base_now: str | os.PathLike[str] | None = None,
        trust_remote_code: bool = False,
    ) -> "ModelSource":
        """As it was trained or stored, unless `quantization` says otherwise. `dtype` defaults to the device's."""
        name, base_now = os.fspath(name), os.fspath(base_now) if base_now else None
        repo, provenance = find_model(name, trust_remote_code)
        origin = _base_of(repo, provenance, base_now) if repo.is_adapter else repo
        trained = provenance if repo.is_adapter else None
        settings = trained.quantization if trained else Quantization(type="none")
        changes = {"type": quantization or settings.type, "compute_dtype": dtype or "auto"}
        if changes["type"] != settings.type:
            changes["rounding"] = "nearest"
        base = _as_trained(origin, settings.model_copy(update=changes), backend, trained)
        if trained and not trained.is_of(base):
            if base_now:
                raise UserError(f"{base_now} is not the model that '{name}' was trained on, which was {trained.base}.")
            raise UserError(
                f"The base model {trained.base} has changed since '{name}' was trained on it. Restore it, or name a "
                "copy of the original with --base PATH."
            )
        if trained and base.quantization.rounding == "calibrated":
            base.calibrated = codes_of(repo, trained.codes)
        chat = ChatFormat(repo if repo.file("tokenizer_config.json") else origin)
        return ModelSource(base, chat, repo if repo.is_adapter else None, provenance, run_of(name))

    @property
    def system(self) -> str | None:
        """The system prompt that it was trained with. After another program's conversion, only the template has it."""
        return self.provenance.system if self.provenance else self.chat.saved_system

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return self.provenance.tools if self.provenance else None

    @property
    def fingerprint(self) -> str:
        """Of all that decides its answers, but for rounding."""
        files = [self.adapter.file(name) for name in (WEIGHTS, "adapter_config.json")] if self.adapter else []
        settings = self.base.quantization.model_dump(exclude={"compute_dtype"})
        return repr([self.base.sample, settings, [checksum(file) for file in files if file]])

    def asked_as(self, other: "ModelSource") -> "ModelSource":
        """With the other's columns, system prompt and tools, unless it has its own."""
        return self if self.provenance else replace(self, provenance=other.provenance)

    def on(self, backend: Backend, dtype: str) -> "ModelSource":
        settings = self.base.quantization.model_copy(update={"compute_dtype": dtype})
        base = _as_trained(self.base.repo, settings, backend, self.provenance)
        base.calibrated = self.base.calibrated
        return replace(self, base=base)

    def load(self, fp8_kernels: bool = False, supplier: Supplier | None = None) -> "LoadedModel":
        if fp8_kernels and not (self.base.format.name == "FP8" and self.base.quantization.type == "none"):
            raise UserError("--fp8-kernels is for a checkpoint that is stored in FP8 and loaded as stored.")
        if fp8_kernels and (self.base.backend.capability or (0, 0)) < (8, 9):
            raise UserError("--fp8-kernels needs a GPU of compute capability 8.9 or more, such as an L4 or H100.")
        Budget(self.base.backend).place_lookups(self.base, self.base.backend.free_memory())
        model = load_model(self.base, fp8_kernels, supplier=supplier)
        return LoadedModel(self, model, load_adapter(model, self.base, self.adapter) if self.adapter else None)


def _as_trained(repo: Repo, settings: Quantization, backend: Backend, trained: Provenance | None) -> Base:
    if not trained:
        return Base(repo, settings, backend)
    return Base(repo, settings, backend, trained.quantization.compute_dtype, trained.plain_experts)


def _base_of(adapter: Repo, provenance: Provenance | None, base_now: str | None) -> Repo:
    if provenance:
        name, revision = provenance.base, provenance.revision
    else:
        config = read_config(adapter)
        name, revision = config.base_model_name_or_path, config.revision
    if base_now:
        return find_weights(base_now, revision if base_now == name else None, adapter.trust_remote_code)
    try:
        if not name:
            raise UserError("Its adapter_config.json names none.")
        if provenance and not revision and not Path(name).exists():  # the hub may have another model of that name
            raise UserError(f"It was the folder '{name}'.")
        return find_weights(name, revision, adapter.trust_remote_code)
    except UserError as error:
        raise UserError(
            f"Can't find the base model of '{adapter.name}'. {error} Say where it is now with --base PATH."
        ) from None


class LoadedModel:
    """A model in memory. Every function that takes a model's name takes one of these too."""

    def __init__(self, source: ModelSource, model: nn.Module, adapted: PeftModel | None):
        """`model` is transformers' own, with the adapter's layers in it."""
        self.source, self.model, self.adapted = source, model, adapted
        self.base, self.chat = source.base, source.chat
        self.engine = self._new_engine()

    def _new_engine(self) -> Engine:
        return Engine(self.model, self.base, self.chat.tokenizer, Budget(self.base.backend))

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        assert self.adapted
        tuned, self.engine = self.engine, self._new_engine()
        try:
            with without_adapter(self.adapted):
                yield
        finally:
            self.engine = tuned

    def lend(self, wanted: Base) -> nn.Module:
        """The weights, for a training run that would have loaded the same."""
        if wanted.quantization.rounding == "calibrated":
            raise UserError("A calibrated run loads its own base, which a sweep makes only once. Leave `base` out.")
        have, want = ((b.repo.name, b.repo.revision, b.quantization.model_dump()) for b in (self.base, wanted))
        if self.adapted or have != want:
            raise UserError(f"`base` must be the config's model without an adapter: {want}. It is {have}.")
        if wanted.plain_experts and wanted.experts:
            raise UserError("This run's experts were trained in 16 bits, so it loads its own base. Leave `base` out.")
        self.engine = self._new_engine()
        return self.model
