"""The merged model's tensors, as a compressed-tensors checkpoint has them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.exporting.merge import Merged
from qlora_kit.weights.stack_files import separate_names
from qlora_kit.weights.structure import is_router

Conversion = Callable[[Iterable[tuple[str, Tensor]]], Iterator[tuple[str, Tensor]]]


def as_fp8(merged: Merged) -> tuple[Conversion, dict[str, Any]]:
    """A scale for each output channel, and activations scaled token by token at inference: it needs no calibration."""
    from compressed_tensors.quantization import preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    layers, scheme = Layers(merged, "FP8"), preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    scheme.format = "float-quantized"

    def converted(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in tensors:
            matrices = layers.matrices(key, tensor)
            if not matrices:
                yield key, tensor
            for name, weight in matrices.items():
                scale = calculate_qparams(weight.amin(1, True), weight.amax(1, True), scheme.weights)[0]
                yield f"{name}_scale", scale
                yield name, quantize(weight.float(), scale.float(), None, scheme.weights, torch.float8_e4m3fn)

    return converted, layers.settings(scheme)


class Layers:
    """Which tensors are compressed. The format knows only linear layers, so each expert's matrices must be such."""

    def __init__(self, merged: Merged, format: str):
        self.merged, base = merged, merged.base
        if any(type(module) is not nn.Linear for module in base.linears.values()):
            raise UserError(f"{format} export is for models made of plain linear layers. Export `merged` instead.")
        self.linears = {name for name in merged.layers.values() if name in base.linears}
        self.expert_names = {part: separate_names(base, part) for part in {n.rpartition(".")[2] for n in merged.files}}
        self.has_experts = bool(merged.files) and all(self.expert_names.values())

        plain = [n for n, m in base.skeleton.named_modules() if isinstance(m, nn.Linear) and n not in self.linears]
        plain += [layer for layer in merged.layers.values() if is_router(layer, base.experts)]
        plain = [layer for layer in plain if layer not in self.linears]
        # Servers match these against the checkpoint's names.
        as_stored = [key.removesuffix(".weight") for key, layer in merged.layers.items() if layer in plain]
        self.ignored = list(dict.fromkeys(plain + as_stored))
        if base.has_experts and not self.has_experts:
            say("The experts stay in 16 bits, since transformers reads this family's only as whole stacks.")
            renamed = [key.removesuffix(".weight") for key in merged.stack_of_key if key.endswith(".weight")]
            self.ignored += [r"re:.*\.experts(\..*)?$", *renamed]

    @property
    def widths(self) -> set[int]:
        """Of the inputs of all that is compressed."""
        base = self.merged.base
        stacks = base.stacks.values() if self.has_experts else ()
        return {base.linears[name].in_features for name in self.linears} | {stack.shape[2] for stack in stacks}

    def settings(self, scheme: Any) -> dict[str, Any]:
        from compressed_tensors.quantization import QuantizationConfig

        own = {"format": scheme.format, "ignore": self.ignored, "quantization_status": "compressed"}
        return QuantizationConfig(config_groups={"group_0": scheme}, **own).model_dump(mode="json")

    def keys_of(self, name: str, expert: int) -> list[str]:
        """Of the matrices that lie above each other in a linear layer's weight, or in one expert of a stack."""
        file = self.merged.files.get(name)
        if not file:
            return [self.merged.base.keys[name]]
        if not file.fused:
            return file.separate[expert]
        return [f"{file.fused.rpartition('.')[0]}.{expert}.{own}" for own in self.expert_names[name.rpartition(".")[2]]]

    def matrices(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """Those that are compressed in its place, by their keys."""
        merged, stack = self.merged, self.merged.stack_of_key.get(key)
        if not (stack and self.has_experts):
            return {key: tensor} if merged.layers.get(key) in self.linears else {}
        if not merged.files[stack].fused:
            return {key: tensor}
        keys = [own for number in range(len(tensor)) for own in self.keys_of(stack, number)]
        return dict(zip(keys, tensor.flatten(0, 1).chunk(len(keys)), strict=True))
