"""The base model, and all that is known of it before its weights load."""

from functools import cached_property

import torch
import xxhash
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from qlora_kit.config import Quantization
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo
from qlora_kit.model.checkpoint import Checkpoint
from qlora_kit.model.device import compute_dtype
from qlora_kit.model.formats import Bnb4bit, bits_of_4bit, find_format


def decoder_layers(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The model's stack of layers, and its name."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    layers = max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
    return next(name for name, module in model.named_modules() if module is layers), layers


class Base:
    def __init__(self, repo: Repo, quantization: Quantization, device: torch.device, trained_in: str | None = None):
        """`trained_in` is the compute dtype of the run that this base is loaded for, if that is over."""
        self.repo, self.device = repo, device
        if not repo.file("config.json"):
            raise UserError(f"'{repo.name}' is an adapter. Set `model` to its base, and lora.init_from to it.")
        self.format = find_format(repo.json("config.json"))
        config = repo.load(AutoConfig)
        self.dtype = compute_dtype(quantization.compute_dtype, device, config.get_text_config().model_type)
        # Weights are rounded to this before they are quantized, so it decides some of their 4-bit codes.
        self.rounded_to = getattr(torch, trained_in) if trained_in else self.dtype
        kind = quantization.type
        if kind == "auto":
            kind = "none" if self.format.companions else "nf4"
        elif isinstance(self.format, Bnb4bit) and kind == self.format.name:
            kind = "none"  # quantizing it again could only lose more
        dtype_name = str(self.dtype).removeprefix("torch.")
        self.quantization = quantization.model_copy(update={"type": kind, "compute_dtype": dtype_name})
        self.to_4bit = kind in ("nf4", "fp4")

        for name in ("quantization_config", "compression_config"):
            vars(config).pop(name, None)
        try:
            with torch.device("meta"):
                self.skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=repo.trust_remote_code)
        except ValueError:
            raise UserError(f"'{repo.name}' is a {config.model_type} model, not a causal language model.") from None
        self.text_config = self.skeleton.config.get_text_config()
        self.context: int = getattr(self.text_config, "max_position_embeddings", None) or 8192

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.repo, self.format)

    @cached_property
    def fingerprint(self) -> str:
        """The commit of a hub model; a hash of a folder's weights and config."""
        if not self.repo.is_local:
            return str(self.repo.revision)
        config = sorted(item for item in self.repo.json("config.json").items() if item[0] != "transformers_version")
        return xxhash.xxh3_128_hexdigest(f"{self.checkpoint.fingerprint()}{config}".encode())

    @cached_property
    def linears(self) -> dict[str, nn.Module]:
        """The skeleton's layers that 4-bit loading quantizes."""
        skipped = [*get_keys_to_not_convert(self.skeleton), "dt_proj"]  # Mamba reads that weight directly
        return {
            name: module
            for name, module in self.skeleton.named_modules()
            if type(module) in (nn.Linear, Conv1D) and should_convert_module(name, skipped)
        }

    def planned_bytes(self) -> tuple[int, int]:
        """What loading will take: for the quantized weights, and for those that stay in the compute dtype."""
        quantized, plain = 0.0, sum(parameter.numel() for parameter in self.skeleton.parameters())
        for name, module in self.linears.items() if self.quantization.type != "dequantize" else ():
            settings = self.quantization
            bits = bits_of_4bit(settings.block_size, settings.double_quant) if self.to_4bit else self.format.bits(name)
            if bits:
                quantized, plain = quantized + module.weight.numel() * bits / 8, plain - module.weight.numel()
        return int(quantized), plain * self.dtype.itemsize

    def key(self, parameter: str) -> str | None:
        """A parameter's name in the checkpoint, where the modules that wrap the decoder may differ."""
        return self._keys.get(self._unwrapped(parameter))

    @cached_property
    def _keys(self) -> dict[tuple[str, ...], str]:
        return {self._unwrapped(name): name for name in self.checkpoint.names}

    def _unwrapped(self, name: str) -> tuple[str, ...]:
        wrappers = ("model", "language_model", self.skeleton.base_model_prefix)
        return tuple(part for part in name.split(".") if part not in wrappers)
