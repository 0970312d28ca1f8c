"""AWQ, GPTQ and ModelOpt. Each is decoded with compressed-tensors' converters and kernels."""

from fnmatch import fnmatch
from typing import Any

import torch

from qlora_kit.errors import UserError
from qlora_kit.weights.formats import Format, moved, unreadable
from qlora_kit.weights.quantized import Encoded, QuantizedWeight, Tensors


def _parts(layer: str, tensors: Tensors, *names: str) -> list[torch.Tensor]:
    if missing := [name for name in names if name not in tensors]:
        raise UserError(f"The checkpoint lacks {layer}.{missing[0]}.")
    return [tensors[name] for name in names]


class Awq(Format):
    name = "AWQ INT4"
    companions = ("qweight", "qzeros", "scales")

    def __init__(self, settings: dict[str, Any]):
        from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter

        bits, version = settings.get("bits", 4), str(settings.get("version", "gemm")).lower()
        if (bits, version) != (4, "gemm") or not settings.get("zero_point", True):
            raise unreadable(f"AWQ with {bits} bits in the {version} layout, zero_point {settings.get('zero_point')}")
        self.converter = AutoAWQConverter(group_size=settings.get("group_size", 128), ignore=())
        self.scheme = next(iter(self.converter.update_config(None).config_groups.values()))
        self.plain = settings.get("modules_to_not_convert") or ()

    def weight(self, layer: str, tensors: Tensors, device: torch.device) -> QuantizedWeight:
        from compressed_tensors.compressors import PackedQuantizationCompressor

        _parts(layer, tensors, *self.companions)
        converted = self.converter.process({f"layer.{part}": tensor for part, tensor in tensors.items()})
        own = {name.removeprefix("layer."): tensor for name, tensor in converted.items()}
        return Encoded(moved(own, device), lambda t: PackedQuantizationCompressor.decompress(t, self.scheme)["weight"])

    def bits(self, layer: str) -> float | None:
        return None if any(name in layer for name in self.plain) else 4 + 20 / self.converter.group_size


class Gptq(Format):
    """With act-order, `g_idx` gives each column's group. compressed-tensors packs as GPTQ does, but lacks that."""

    companions = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: dict[str, Any]):
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise unreadable(f"GPTQ in the layout '{'marlin' if settings.get('is_marlin_format') else layout}'")
        if settings.get("pack_dtype", "int32") != "int32":
            raise unreadable(f"GPTQ packed in {settings['pack_dtype']}")
        self.zeros_lack = int(layout == "gptq")  # the first layout stores each zero point less one
        self.name, self.settings = f"GPTQ INT{settings.get('bits', 4)}", settings

    def weight(self, layer: str, tensors: Tensors, device: torch.device) -> QuantizedWeight:
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        packed, zeros, scales = _parts(layer, tensors, "qweight", "qzeros", "scales")
        groups, rows = scales.shape
        bits = 32 * zeros.shape[1] // rows  # a checkpoint may give some layers more
        shape, middle = torch.Size([rows, 32 * len(packed) // bits]), 2 ** (bits - 1)  # unpacking subtracts the middle
        zeros = unpack_from_int32(zeros, bits, scales.shape).int()
        zeros = (zeros + middle + self.zeros_lack) % 2**bits - middle
        size = self.settings.get("group_size", 128) if groups > 1 else shape[1]
        own = {"packed": packed.T.contiguous(), "zeros": zeros.T.char().contiguous(), "scales": scales.T.contiguous()}
        own["groups"] = tensors.get("g_idx", torch.arange(shape[1]) // size).int()

        def decode(stored: Tensors) -> torch.Tensor:
            zero, scale = (stored[name].index_select(1, stored["groups"]) for name in ("zeros", "scales"))
            return unpack_from_int32(stored["packed"], bits, shape).to(scale.dtype).sub_(zero).mul_(scale)

        return Encoded(moved(own, device), decode)

    def bits(self, layer: str) -> float:
        return self.settings.get("bits", 4) + max(0, 24 / self.settings.get("group_size", 128))


class ModelOpt(Format):
    """A layer's tensors show which of the two it has. NVFP4 multiplies by a global scale, and has one for each 16."""

    companions = ("weight_scale",)
    BITS = (("NVFP4", 4.5), ("W4A16_NVFP4", 4.5), ("FP8", 8), ("FP8_PER_CHANNEL_PER_TOKEN", 8))

    def __init__(self, settings: dict[str, Any]):
        self.kind = settings.get("quant_algo")
        self.kinds = {name: own["quant_algo"] for name, own in settings.get("quantized_layers", {}).items()}
        self.plain = settings.get("exclude_modules") or settings.get("ignore") or ()
        kinds = set(self.kinds.values()) or {self.kind}
        if unknown := kinds - dict(self.BITS).keys():
            raise unreadable(f"ModelOpt's {unknown.pop()}")
        self.name = " and ".join(sorted({"NVFP4" if "FP4" in kind else "FP8" for kind in kinds}))

    def weight(self, layer: str, tensors: Tensors, device: torch.device) -> QuantizedWeight:
        from compressed_tensors.compressors import NVFP4PackedCompressor
        from compressed_tensors.quantization import preset_name_to_scheme

        weight, scale = _parts(layer, tensors, "weight", "weight_scale")
        if weight.dtype != torch.uint8:
            own = {"weight": weight, "scale": scale.float().reshape(-1, 1)}
            return Encoded(moved(own, device), lambda stored: stored["weight"].float().mul_(stored["scale"]))
        overall = 1 / _parts(layer, tensors, "weight_scale_2")[0].float().reshape(1)
        own = {"weight_packed": weight, "weight_scale": scale, "weight_global_scale": overall}
        scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
        return Encoded(moved(own, device), lambda stored: NVFP4PackedCompressor.decompress(stored, scheme)["weight"])

    def bits(self, layer: str) -> float | None:
        if self.kinds:  # an entry may name all the experts of a layer
            kind = self.kinds.get(layer) or self.kinds.get(layer.partition(".experts.")[0] + ".experts")
            return dict(self.BITS).get(kind or "")
        return None if any(fnmatch(layer, pattern) for pattern in self.plain) else dict(self.BITS)[self.kind or ""]
