"""Loading the base model, so that no more than one layer that will be stored compressed is ever dense."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import CompressedTensorsConfig, GenerationConfig

from qlora_kit.console import progress
from qlora_kit.errors import UserError
from qlora_kit.weights.base import Base
from qlora_kit.weights.calibrated import Calibrated
from qlora_kit.weights.experts import keep_stack, use_our_routine
from qlora_kit.weights.formats import Bnb4bit, CompressedTensors
from qlora_kit.weights.quantized import FourBit, QuantizedWeight, dense_weight
from qlora_kit.weights.reader import WeightReader
from qlora_kit.weights.sharding import Sharded
from qlora_kit.weights.stack_files import load_stack, stack_files
from qlora_kit.weights.stacks import FourBitStack
from qlora_kit.weights.structure import blank_towers, stack_names
from qlora_kit.weights.supplier import Supplier, nearest, read_linear
from qlora_kit.weights.warmup import NoWarmup


def load_model(
    base: Base, fp8_kernels: bool = False, sharded: bool = False, supplier: Supplier | None = None
) -> nn.Module:
    """The frozen model. `fp8_kernels` asks for transformers' optimized FP8 inference, which has no gradients."""
    options = {"dtype": base.dtype, "device_map": {"": base.backend.device}, "output_loading_info": True}
    options["use_kernels"] = False  # or on a GPU, transformers downloads kernels from the hub and runs their code
    is_4bit = base.to_4bit or (base.quantization.type == "none" and isinstance(base.format, Bnb4bit))
    if sharded and not is_4bit:
        raise UserError("train.shard_base shards 4-bit weights. Set quantization.type to nf4.")
    if base.needs_eager_attention:
        options["attn_implementation"] = "eager"
    if base.quantization.rounding == "calibrated":
        supplier = supplier or Calibrated(base)
    if supplier:
        model, report = _streamed(base, options, sharded, supplier)
    elif fp8_kernels:
        if isinstance(base.format, CompressedTensors):
            options["quantization_config"] = CompressedTensorsConfig(use_optimized_inference=True)
        model, report = base.repo.load(base.auto_class, **options)
    elif (
        base.quantization.type == "dequantize" and base.format.has_dequantize_mode and not (base.towers or base.experts)
    ):
        model, report = _dequantized_by_transformers(base, options)
    else:
        model, report = _streamed(base, options, sharded, None)
    for kind, problem in (("missing", "lacks"), ("unexpected", "has tensors that its model doesn't use, such as")):
        names = sorted(name for name in report[f"{kind}_keys"] if not base.is_litter(name))
        if names := list(filter(base.is_text, names)):
            raise UserError(f"The checkpoint '{base.repo.name}' {problem} {names[0]} ({len(names)} in all).")
    model.generation_config = GenerationConfig()  # no repetition penalty or sampling that the user didn't ask for
    model.name_or_path = model.config.name_or_path = base.repo.name
    return model.requires_grad_(False).eval()


def _dequantized_by_transformers(base: Base, options: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    from compressed_tensors.quantization import QuantizationMetadata

    mode = CompressedTensorsConfig(dequantize=True)
    # It decodes in the checkpoint's own number format, as `none` does.
    model, report = base.repo.load(base.auto_class, quantization_config=mode, **options | {"dtype": "auto"})
    for module in model.modules():  # some releases leave the layers rounding their inputs
        if hasattr(module, "quantization_scheme"):
            QuantizationMetadata.clear_quantization(module)
    for parameter in model.parameters():  # not the buffers: RoPE's frequencies must stay in float32
        parameter.data = parameter.data.to(base.dtype)
    return model, report | {"unexpected_keys": set(report["unexpected_keys"]) & set(base.reader.names)}


class _OnDemand:
    """Stands in for a tensor until transformers indexes it."""

    def __init__(self, reader: WeightReader, name: str):
        self.reader, self.name = reader, name

    def __getitem__(self, index: Any) -> Tensor:
        return self.reader.dense(self.name)[index]


def _streamed(
    base: Base, options: dict[str, Any], sharded: bool, supplier: Supplier | None
) -> tuple[nn.Module, dict[str, Any]]:
    """transformers builds the model around blanks that take no memory; each is then replaced by a quantized layer.

    The towers stay blank.
    """
    layers, device = _quantized_layers(base, supplier), base.backend.device
    tensors: dict[str, Any] = {key: _OnDemand(base.reader, key) for key in base.reader.names}
    blank = torch.full((), torch.nan, dtype=base.dtype, device=device)
    wanted = base.skeleton.state_dict()
    on_host = list(base.lookups) if base.has_lookups_on_host else []
    replaced = {f"{name}.weight" for name in (*layers, *on_host)}
    for key, (name, conversion) in base.destinations.items():
        if not conversion and (name in replaced or not base.is_text(name)) and wanted[name].is_floating_point():
            tensors[key] = blank.expand(wanted[name].shape)
    files = stack_files(base)
    for name, stored in files.items():
        for key in stored.keys:
            del tensors[key]
        tensors[name] = blank.expand(wanted[name].shape)
    options = options | {"config": deepcopy(base.skeleton.config), "quantization_config": NoWarmup()}
    model, report = type(base.skeleton).from_pretrained(
        None, state_dict=tensors, ignore_mismatched_sizes=True, **options
    )
    # With a quantizer, some releases take any shape.
    misfits = [name for name, tensor in model.state_dict().items() if tensor.shape != wanted.get(name, tensor).shape]
    if misfits or report["mismatched_keys"]:
        raise UserError(f"The tensors of '{base.repo.name}' don't have the shapes that its config gives.")
    blank_towers(model, base.towers, blank)  # any that had to be converted or cast
    for name in on_host:
        _keep_on_host(model.get_submodule(name), base.reader.dense(base.keys[f"{name}.weight"]).to(base.dtype), base)
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),)) if sharded else None
    for name in progress("Loading", "layers", layers):
        plain = model.get_submodule(name)
        if supplier and supplier.has(f"{name}.weight"):
            weight = supplier.linear(f"{name}.weight")
        else:
            weight = _quantized(name, plain, base)
        if isinstance(weight, FourBit) and sharded:
            weight = Sharded(weight, mesh)
        model.set_submodule(name, weight.in_place_of(plain))
        model.is_loaded_in_4bit = isinstance(weight, FourBit)  # PEFT reads this
    for name in progress("Loading", "layers' experts", base.experts) if base.experts else ():
        experts = model.get_submodule(name)
        use_our_routine(experts)
        for part in stack_names(experts):
            own, converted = f"{name}.{part}", getattr(experts, part).data
            if supplier and own in base.stacks and supplier.has(own):
                stack = supplier.stack(own)
            else:
                stack = load_stack(base, own, files.get(own), converted)
            if mesh and isinstance(stack, FourBitStack):
                stack.weight = Sharded(stack.weight, mesh)
            keep_stack(experts, part, stack, blank)
    return model, report


def _keep_on_host(table: nn.Embedding, weight: Tensor, base: Base) -> None:
    """Only the rows that are looked up go to the device."""
    table.weight = nn.Parameter(weight, False)
    table.cpu()
    table.register_forward_pre_hook(lambda _, inputs: tuple(ids.cpu() for ids in inputs))
    table.register_forward_hook(lambda _, inputs, rows: base.backend.upload(rows))


def _quantized_layers(base: Base, supplier: Supplier | None) -> list[str]:
    if base.to_4bit:
        return list(base.linears)
    if supplier:
        return [name for name in base.linears if supplier.has(f"{name}.weight")]
    if base.quantization.type == "none":
        return [name for name in base.linears if base.reader.is_encoded(base.keys.get(f"{name}.weight", ""))]
    return []


def _quantized(name: str, plain: nn.Module, base: Base) -> QuantizedWeight:
    key = base.keys.get(f"{name}.weight")  # a weight that transformers makes from other tensors has none
    if key and not base.to_4bit:
        return base.reader.quantized(key, base.backend.device)
    weight = read_linear(base, f"{name}.weight") if key else dense_weight(plain, plain.weight.dtype).detach()
    return nearest(base, weight)
