"""Loading the base model, so that no more than one layer that will be stored compressed is ever dense."""

from copy import deepcopy
from typing import Any

import torch
from bitsandbytes.functional import QuantState
from bitsandbytes.nn import Linear4bit, Params4bit
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, GenerationConfig
from transformers.pytorch_utils import Conv1D

from qlora_kit.console import progress
from qlora_kit.errors import UserError
from qlora_kit.model.base import Base
from qlora_kit.model.checkpoint import Checkpoint
from qlora_kit.model.formats import Bnb4bit, CompressedTensors
from qlora_kit.model.heap import reusing_memory
from qlora_kit.model.linear import CompressedLinear
from qlora_kit.model.quantizing import quantize
from qlora_kit.model.sharding import ShardedLinear
from qlora_kit.model.warmup import NoWarmup

LEGACY_BUFFERS = (".attn.bias", ".masked_bias", ".inv_freq")  # older checkpoints store these constants


def load_model(base: Base, fp8_kernels: bool = False, sharded: bool = False) -> nn.Module:
    """The frozen model. `fp8_kernels` asks for transformers' optimized FP8 inference, which has no gradients."""
    options = {"dtype": base.dtype, "device_map": {"": base.device}, "output_loading_info": True}
    options["use_kernels"] = False  # or on a GPU, transformers downloads kernels from the hub and runs their code
    is_4bit = base.to_4bit or (base.quantization.type == "none" and isinstance(base.format, Bnb4bit))
    if sharded and not is_4bit:
        raise UserError("train.shard_base shards 4-bit weights. Set quantization.type to nf4.")
    if getattr(base.text_config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA silently leaves the cap out
    if fp8_kernels:
        if isinstance(base.format, CompressedTensors):
            options["quantization_config"] = CompressedTensorsConfig(use_optimized_inference=True)
        model, report = base.repo.load(AutoModelForCausalLM, **options)
    elif base.quantization.type == "dequantize" and base.format.has_dequantize_mode:
        model, report = _dequantized_by_transformers(base, options)
    else:
        model, report = _streamed(base, options, sharded)
    for kind, problem in (("missing", "lacks"), ("unexpected", "has tensors that its model doesn't use, such as")):
        if names := sorted(name for name in report[f"{kind}_keys"] if not name.endswith(LEGACY_BUFFERS)):
            raise UserError(f"The checkpoint '{base.repo.name}' {problem} {names[0]} ({len(names)} in all).")
    model.generation_config = GenerationConfig()  # no repetition penalty or sampling that the user didn't ask for
    model.name_or_path = model.config.name_or_path = base.repo.name
    return model.requires_grad_(False).eval()


def stored_size(model: nn.Module) -> tuple[int, int]:
    """The bytes that the frozen weights really take: those of compressed layers, and all the others."""
    tensors = []
    for module in model.modules():
        if isinstance(module, Linear4bit | CompressedLinear):
            tensors += [tensor for name, tensor in module.named_parameters() if name != "bias"]
            if state := getattr(module, "quant_state", None):
                tensors += [state.absmax, *([state.state2.absmax] if state.nested else [])]
    compressed = {id(tensor): getattr(tensor, "to_local", tensor.detach)().nbytes for tensor in tensors}
    plain = sum(p.nbytes for p in model.parameters() if id(p) not in compressed and not p.requires_grad)
    return sum(compressed.values()), plain


def _dequantized_by_transformers(base: Base, options: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    from compressed_tensors.quantization import QuantizationMetadata

    mode = CompressedTensorsConfig(dequantize=True)
    # It decodes in the checkpoint's own number format, as `none` does.
    model, report = base.repo.load(AutoModelForCausalLM, quantization_config=mode, **options | {"dtype": "auto"})
    for module in model.modules():  # some releases leave the layers rounding their inputs
        if hasattr(module, "quantization_scheme"):
            QuantizationMetadata.clear_quantization(module)
    for parameter in model.parameters():  # not the buffers: RoPE's frequencies must stay in float32
        parameter.data = parameter.data.to(base.dtype)
    return model, report | {"unexpected_keys": set(report["unexpected_keys"]) & set(base.checkpoint.names)}


class _OnDemand:
    """Stands in for a tensor until transformers indexes it."""

    def __init__(self, checkpoint: Checkpoint, name: str):
        self.checkpoint, self.name = checkpoint, name

    def __getitem__(self, index: Any) -> Tensor:
        return self.checkpoint.dense(self.name)[index]


def _streamed(base: Base, options: dict[str, Any], sharded: bool) -> tuple[nn.Module, dict[str, Any]]:
    """transformers builds the model around blanks that take no memory; each is then replaced by a compressed layer."""
    checkpoint = base.checkpoint
    keys = {name: base.key(f"{name}.weight") for name in base.linears}
    if not base.to_4bit:
        keys = {n: k for n, k in keys.items() if base.quantization.type == "none" and k and checkpoint.is_encoded(k)}
    blank = torch.full((), torch.nan, dtype=base.dtype, device=base.device)
    tensors = {name: _OnDemand(checkpoint, name) for name in checkpoint.names}
    tensors |= {key: blank.expand(base.linears[name].weight.shape) for name, key in keys.items() if key}
    options = options | {"config": deepcopy(base.skeleton.config), "quantization_config": NoWarmup()}
    try:
        model, report = type(base.skeleton).from_pretrained(None, state_dict=tensors, **options)
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise UserError(f"The tensors of '{base.repo.name}' don't have the shapes that its config gives.") from None
    mesh = init_device_mesh(base.device.type, (torch.distributed.get_world_size(),)) if sharded else None
    with reusing_memory(torch.device("cpu")):  # every weight passes through the host
        for name in progress("Loading", "layers", keys):
            layer = _compressed(model.get_submodule(name), keys[name], base)
            model.set_submodule(name, ShardedLinear(layer, mesh) if sharded else layer)
    model.is_loaded_in_4bit = any(isinstance(module, Linear4bit) for module in model.modules())  # PEFT reads this
    return model, report


def _compressed(dense: nn.Module, key: str | None, base: Base) -> nn.Module:
    """`key` is None for a layer that transformers has put together from other tensors, and so has loaded."""
    if base.to_4bit:
        weight = base.checkpoint.dense(key) if key else dense.weight.data
        if weight.shape != dense.weight.shape:
            raise UserError(f"{key} in '{base.repo.name}' doesn't have the shape that its config gives.")
        weight = (weight.T if isinstance(dense, Conv1D) else weight).to(base.device, base.rounded_to).to(base.dtype)
        packed, state = quantize(weight, base.quantization)
    else:
        layer = str(key).removesuffix(".weight")
        tensors = base.checkpoint.layer(layer)
        if not isinstance(base.format, Bnb4bit):
            return CompressedLinear(dense, tensors, base.format.decoder(layer))
        packed, state = tensors.pop("weight").to(base.device), QuantState.from_dict(tensors, base.device)
    linear = Linear4bit(state.shape[1], state.shape[0], False, base.dtype, device="meta")
    linear.weight = Params4bit(
        packed, False, state, state.blocksize, state.nested, state.quant_type, packed.dtype, linear, bnb_quantized=True
    )
    linear.bias, linear.quant_state = dense.bias, state
    linear.support_avx512bf16_for_cpu = False  # or an eval-mode forward repacks the weight, for good
    return linear
