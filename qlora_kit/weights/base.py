"""The base model, and all that is known of it before its weights load."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn
from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from qlora_kit.backend import Backend
from qlora_kit.config import Quantization
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo
from qlora_kit.weights.finding import GgufRepo, find_format
from qlora_kit.weights.formats import Bnb4bit, bits_of_4bit
from qlora_kit.weights.reader import WeightReader
from qlora_kit.weights.structure import (
    auto_class_of,
    build_skeleton,
    decoder_of,
    experts_of,
    is_router,
    stack_names,
    towers_of,
)


class Conversion(NamedTuple):
    operations: tuple[Any, ...]  # transformers'
    place: int  # of the tensor's kind, among those that go into one parameter


class Codes(NamedTuple):
    """A saved, calibrated rounding of a base."""

    folder: Path
    fingerprint: str


class Base:
    def __init__(
        self,
        repo: Repo,
        quantization: Quantization,
        backend: Backend,
        trained_in: str | None = None,
        plain_experts: bool = False,
    ):
        """`trained_in` is the compute dtype of the run that this base is loaded for, if that is over.

        `plain_experts` is for a run of format 1, whose experts were neither quantized nor adapted. To it, a router
        was a linear layer like any other.
        """
        self.repo, self.backend, self.plain_experts = repo, backend, plain_experts
        if repo.is_adapter:
            raise UserError(f"'{repo.name}' is an adapter. Set `model` to its base, and lora.init_from to it.")
        self.format = find_format(repo)
        config = repo.load(AutoConfig)
        if quantization.compute_dtype == "auto":
            self.dtype = backend.default_dtype(config.get_text_config().model_type)
        else:
            self.dtype = getattr(torch, quantization.compute_dtype)
        # Weights are rounded to this before they are quantized, so it decides some of their 4-bit codes.
        self.rounded_to = getattr(torch, trained_in) if trained_in else self.dtype

        for name in ("quantization_config", "compression_config"):
            vars(config).pop(name, None)
        self.auto_class = auto_class_of(config)
        self.skeleton = build_skeleton(repo, config, self.auto_class)
        self.towers = towers_of(self.skeleton)
        self.has_lookups_on_host = False  # the memory plan may decide otherwise, before the weights load
        self.text_config = self.skeleton.config.get_text_config()
        self.context: int = max(0, getattr(self.text_config, "max_position_embeddings", None) or 0) or 8192

        kind, dtype_name = self._resolved(quantization.type), str(self.dtype).removeprefix("torch.")
        self.quantization = quantization.model_copy(update={"type": kind, "compute_dtype": dtype_name})
        self.to_4bit = kind in ("nf4", "fp4")
        self.calibrated: Codes | None = None  # set before the weights load, if they are so rounded
        if quantization.rounding == "calibrated" and not self.to_4bit:
            raise UserError("quantization.rounding is for weights that are rounded at load. Set quantization.type=nf4.")

    def _resolved(self, kind: str) -> str:
        if isinstance(self.format, Bnb4bit) and kind in ("auto", self.format.name):
            # Quantizing it again could only lose more. But bitsandbytes leaves stacks of experts in 16 bits.
            return self.format.name if self.stacks else "none"
        if kind == "auto":
            return "none" if self.format.companions else "nf4"
        return kind

    @property
    def is_tied(self) -> bool:
        """Whether its head and its embeddings are one tensor."""
        return self.skeleton.get_output_embeddings().weight is self.skeleton.get_input_embeddings().weight

    @property
    def needs_eager_attention(self) -> bool:
        """SDPA silently leaves a cap on the scores out."""
        return bool(getattr(self.text_config, "attn_logit_softcapping", None))

    @cached_property
    def reader(self) -> WeightReader:
        if isinstance(self.repo, GgufRepo):
            from qlora_kit.weights.gguf.reader import GgufReader

            return GgufReader(self.repo, self.format, self.skeleton)
        return WeightReader(self.repo, self.format)

    @cached_property
    def fingerprint(self) -> str:
        """The commit of a hub model; a hash of a folder's weights and config."""
        return self.content if self.repo.is_local else str(self.repo.revision)

    @cached_property
    def sample(self) -> str:
        """By which a folder is known to be a copy of a hub model."""
        return self._with_config(self.reader.sample())

    def is_text(self, name: str) -> bool:
        """Whether a module or a tensor is outside the vision and audio towers, which are never loaded."""
        return not f"{name}.".startswith(tuple(f"{tower}." for tower in self.towers))

    def is_litter(self, key: str) -> bool:
        """Older checkpoints store some constants, and AutoGPTQ's have a bias of zeros for each layer that has none."""
        if key.endswith((".attn.bias", ".masked_bias", ".inv_freq")):
            return True
        is_bias = key.endswith(".bias") and key not in self.destinations and key in self.reader.names
        return is_bias and self.reader.is_encoded(f"{key[:-4]}weight") and not self.reader.stored(key).any()

    @cached_property
    def lookups(self) -> dict[str, nn.Embedding]:
        """Tables beside the embeddings that have a row for each token, such as Gemma 4's for each layer."""
        embedding = self.skeleton.get_input_embeddings()
        inside = decoder_of(self.skeleton).named_modules(prefix=self.name_of(decoder_of(self.skeleton)))
        tables = {name: module for name, module in inside if isinstance(module, nn.Embedding) and self.is_text(name)}
        return {
            n: t
            for n, t in tables.items()
            if t is not embedding
            and 2 * t.num_embeddings > embedding.num_embeddings
            and t.embedding_dim >= embedding.embedding_dim
        }

    def name_of(self, module: nn.Module) -> str:
        return next(name for name, other in self.skeleton.named_modules() if other is module)

    def stored_in(self, repo: Repo) -> "Base":
        return Base(repo, self.quantization, self.backend)

    @cached_property
    def content(self) -> str:
        return self._with_config(self.reader.fingerprint())

    def _with_config(self, weights: str) -> str:
        config = sorted(item for item in self.repo.json("config.json").items() if item[0] != "transformers_version")
        return xxhash.xxh3_128_hexdigest(f"{weights}{config}".encode())

    @cached_property
    def linears(self) -> dict[str, nn.Module]:
        """The skeleton's layers that 4-bit loading quantizes."""
        skipped = [*get_keys_to_not_convert(self.skeleton), "dt_proj"]  # Mamba reads that weight directly
        plain = {name: module for name, module in self.skeleton.named_modules() if type(module) in (nn.Linear, Conv1D)}
        return {
            name: module
            for name, module in plain.items()
            if should_convert_module(name, skipped)
            and self.is_text(name)
            and (self.plain_experts or not is_router(name, self.experts))
        }

    @cached_property
    def experts(self) -> dict[str, nn.Module]:
        """The skeleton's modules that our routine for experts computes."""
        return {name: module for name, module in experts_of(self.skeleton).items() if self.is_text(name)}

    @cached_property
    def stacks(self) -> dict[str, nn.Parameter]:
        """Their weights that 4-bit loading quantizes, and that can have adapters."""
        experts = {} if self.plain_experts else self.experts
        return {f"{name}.{part}": getattr(m, part) for name, m in experts.items() for part in stack_names(m)}

    @property
    def rounded_names(self) -> list[str]:
        """Of the parameters that 4-bit loading quantizes."""
        return [*(f"{name}.weight" for name in self.linears), *self.stacks]

    @cached_property
    def weight_count(self) -> int:
        return sum(parameter.numel() for name, parameter in self.skeleton.named_parameters() if self.is_text(name))

    @cached_property
    def has_experts(self) -> bool:
        return any(
            ".experts." in name and p.dim() == 3 and self.is_text(name) for name, p in self.skeleton.named_parameters()
        )

    @property
    def active_experts(self) -> int:
        """For each token. Families name that differently."""
        names = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
        count = next(filter(None, (getattr(self.text_config, name, None) for name in names)), 1)
        return max(count) if isinstance(count, list) else count

    def planned_bytes(self) -> tuple[int, int]:
        """What loading will take: for the quantized weights, and for those that stay in the compute dtype."""
        quantized, plain = 0.0, self.weight_count
        for name, module in self.linears.items():
            if bits := self._bits(name):
                quantized += module.weight.numel() * bits / 8
                plain -= module.weight.numel()
        for name, stack in self.stacks.items():
            module = name.rpartition(".")[0]
            if bits := self._bits(f"{module}.0.down_proj"):  # as a checkpoint would name one expert's
                quantized += stack.numel() * bits / 8
                plain -= stack.numel()
        if self.has_lookups_on_host:
            plain -= sum(table.weight.numel() for table in self.lookups.values())
        return int(quantized), plain * self.dtype.itemsize

    def _bits(self, layer: str) -> float | None:
        if self.to_4bit:
            return bits_of_4bit(self.quantization.block_size, self.quantization.double_quant)
        return None if self.quantization.type == "dequantize" else self.format.bits(layer)

    @cached_property
    def keys(self) -> dict[str, str]:
        """Each parameter's name in the checkpoint. Those that transformers makes from other tensors have none."""
        return {name: key for key, (name, conversion) in self.destinations.items() if not conversion}

    @cached_property
    def destinations(self) -> dict[str, tuple[str, Conversion | None]]:
        """For each tensor of the checkpoint that the model uses: its parameter, and how it is converted for it."""
        transforms, parameters = get_model_conversion_mapping(self.skeleton), self.skeleton.state_dict()
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        conversions = {
            pattern: Conversion(tuple(converter.operations), place)
            for converter in converters
            for place, pattern in enumerate(converter.source_patterns)
        }
        destinations = {}
        for key in self.reader.names:
            name, conversion = rename_source_key(
                key, renamings, converters, self.skeleton.base_model_prefix, parameters
            )
            if name not in parameters and key in parameters:  # it was saved under its new name already
                name, conversion = key, None
            if name in parameters:
                destinations[key] = name, conversions.get(conversion)
        return destinations
