"""The formats that a checkpoint's weights come in. The libraries decode them; this file says which one to call."""

__lazy_modules__ = ["bitsandbytes.functional"]

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from bitsandbytes.functional import QuantState

from qlora_kit.errors import UserError
from qlora_kit.weights.quantized import Encoded, FourBit, QuantizedWeight, Tensors

COMPRESSED_TENSORS = (
    *("float-quantized", "naive-quantized", "int-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
# Stored for quantizing activations at inference, which training doesn't do.
ACTIVATION_SCALES = (
    *("input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "activation_scale"),
)


class Format:
    """Plain floating-point weights, and the base of the other formats."""

    name = "16-bit"
    has_dequantize_mode = False  # in transformers
    companions: tuple[str, ...] = ()  # how the names of the tensors that encode a weight start, besides `weight`
    of_stacks: Mapping[str, str] = {}  # how their names end for a stack of experts, and what each is for one expert
    decoding_bytes = 8  # for each weight, besides the result: the libraries make two float32 copies
    turns_experts = False  # `weight` gives an expert transposed, from how a 16-bit checkpoint has it

    def weight(self, layer: str, tensors: Tensors, device: torch.device) -> QuantizedWeight:
        """From the tensors that encode it, which are on the host."""
        raise NotImplementedError

    def bits(self, layer: str) -> float | None:
        """Per weight of a linear layer, constants included. None if the layer is stored plain."""
        return None


class Bnb4bit(Format):
    companions = ("weight.",)

    def __init__(self, settings: dict[str, Any]):
        self.name = settings.get("bnb_4bit_quant_type", "fp4")
        self.double_quant = settings.get("bnb_4bit_use_double_quant", False)

    def weight(self, layer: str, tensors: Tensors, device: torch.device) -> QuantizedWeight:
        constants = {name: tensor for name, tensor in tensors.items() if name != "weight"}
        return FourBit(tensors["weight"].to(device), QuantState.from_dict(constants, device))

    def bits(self, layer: str) -> float:
        return bits_of_4bit(64, self.double_quant)


def bits_of_4bit(block_size: int, double_quant: bool) -> float:
    """A float32 absmax a block; or 8 bits a block and a float32 for every 256 blocks."""
    return 4 + ((8 + 32 / 256) if double_quant else 32) / block_size


class CompressedTensors(Format):
    companions = ("weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale", "weight_shape")

    def __init__(self, settings: dict[str, Any]):
        from compressed_tensors.quantization import QuantizationConfig

        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense" or settings.get("transform_config"):
            raise unreadable(f"compressed-tensors with {'transforms' if sparsity == 'dense' else sparsity}")
        groups = (settings.get("config_groups") or {}).values()
        formats = {group.get("format") or settings.get("format") for group in groups if group.get("weights")}
        if unknown := formats - set(COMPRESSED_TENSORS):
            raise unreadable(f"compressed-tensors '{unknown.pop()}'")
        known = settings.keys() & {"config_groups", "format", "ignore"}
        self.config = QuantizationConfig.model_validate({key: settings[key] for key in known})
        self.schemes = [scheme for scheme in self.config.config_groups.values() if scheme.weights]
        # transformers misreads a mix of schemes, and some of its releases the older `frozen` status.
        self.has_dequantize_mode = len(self.schemes) == 1 and settings.get("quantization_status") == "compressed"
        kinds = {("FP" if s.weights.type == "float" else "INT") + str(s.weights.num_bits) for s in self.schemes}
        self.name = " and ".join(sorted(kinds)) or Format.name

    def _scheme(self, layer: str) -> Any:
        from compressed_tensors.utils import is_match

        linear = torch.nn.Linear(1, 1, device="meta")
        by_name_first = sorted(self.schemes, key=lambda scheme: "Linear" in scheme.targets)
        return next((s for s in by_name_first if is_match(layer, linear, s.targets, self.config.ignore or ())), None)

    def weight(self, layer: str, tensors: Tensors, device: torch.device) -> QuantizedWeight:
        from compressed_tensors.compressors import BaseCompressor

        scheme = self._scheme(layer)
        if scheme is None:
            raise UserError(f"'{layer}' is stored with scales, but the checkpoint's config gives it no scheme.")
        compressor = BaseCompressor.get_value_from_registry(scheme.format or self.config.format)
        return Encoded(moved(tensors, device), lambda stored: compressor.decompress(stored, scheme)["weight"])

    def bits(self, layer: str) -> float | None:
        scheme = self._scheme(layer)
        if scheme is None:
            return None
        scale_bits = 8 if scheme.weights.type == "float" else 16
        return scheme.weights.num_bits + (scale_bits / scheme.weights.group_size if scheme.weights.group_size else 0)


class PlainFP8(Format):
    """`quant_method: fp8`, with a scale for each block as Qwen and DeepSeek have it, or for each tensor as Mistral."""

    name = "FP8"
    companions = ("weight_scale_inv",)
    of_stacks: Mapping[str, str] = {"_scale_inv": "weight_scale_inv"}

    def __init__(self, settings: dict[str, Any]):
        if settings.get("scale_fmt", "float") not in ("float", "ue8m0", None):
            raise unreadable(f"fp8 with scales in {settings['scale_fmt']}")
        self.block = list(settings.get("weight_block_size") or ())

    def weight(self, layer: str, tensors: Tensors, device: torch.device) -> QuantizedWeight:
        from compressed_tensors.quantization import QuantizationArgs, dequantize

        if tensors["weight_scale_inv"].numel() == 1:
            args = QuantizationArgs(num_bits=8, type="float", strategy="tensor")
        elif self.block:
            args = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=self.block)
        else:
            raise UserError(f"'{layer}' has several scales, but the checkpoint's config gives no weight_block_size.")

        def decode(stored: Tensors) -> torch.Tensor:
            return dequantize(stored["weight"], stored["weight_scale_inv"].float(), args=args)

        return Encoded(moved(tensors, device), decode)

    def bits(self, layer: str) -> float:
        return 8 + (32 / math.prod(self.block) if self.block else 0)


class Mxfp4(Format):
    """gpt-oss's experts. A byte is two 4-bit floats, the first in its low half, and each 32 share a power of two."""

    name = "MXFP4"
    companions = ("weight_packed", "weight_scale")
    of_stacks: Mapping[str, str] = {"_blocks": "weight_packed", "_scales": "weight_scale"}
    decoding_bytes, turns_experts = 2, True

    def weight(self, layer: str, tensors: Tensors, device: torch.device) -> QuantizedWeight:
        """transformers' decoder waits for the device at each call."""
        pairs = _fp4_pairs(device)

        def decode(stored: Tensors) -> torch.Tensor:
            scales = (stored["weight_scale"].int() << 23).view(torch.float32)  # it is a float32's exponent
            values = torch.nn.functional.embedding(stored["weight_packed"].int(), pairs)  # [rows, blocks, 16, 2]
            return values.mul_(scales.bfloat16()[..., None, None]).flatten(1)

        return Encoded(moved(tensors, device), decode)

    def bits(self, layer: str) -> float | None:
        return 4 + 8 / 32 if ".experts." in layer else None


@cache
def _fp4_pairs(device: torch.device) -> torch.Tensor:
    """The two values of each byte."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)
    values, bytes_ = torch.cat([sizes, -sizes]), torch.arange(256)
    return torch.stack([values[bytes_ % 16], values[bytes_ // 16]], 1).to(device)


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    """All but the shape, which is read on the host."""
    return {name: tensor if name == "weight_shape" else tensor.to(device) for name, tensor in tensors.items()}


def unreadable(name: str) -> UserError:
    return UserError(
        f"The model's weights are quantized as {name}, which qlora-kit can't read. Use its 16-bit original, or a "
        "checkpoint in bitsandbytes 4-bit, AWQ, GPTQ, GGUF, FP8, MXFP4, ModelOpt's NVFP4, or compressed-tensors FP8, "
        "INT8, INT4, NVFP4 or MXFP4."
    )
