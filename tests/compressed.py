"""Checkpoints made by the compressed-tensors library, and their dense twins as that library decodes them."""

import json
import shutil

import torch
from compressed_tensors.compressors import ModelCompressor, decompress_module
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from qlora_kit.weights.quantized import stored_size

import tiny
from driving import our_gradients, prepared

_made = {}


def compress(original, folder, schemes, ignore=("lm_head",)):
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16).requires_grad_(False)
    groups = {name: preset_name_to_scheme(name, targets) for name, targets in schemes.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    AutoTokenizer.from_pretrained(original).save_pretrained(folder)
    _made[folder] = model
    return folder


def _calibrate(module):
    args, weight, shape = module.quantization_scheme.weights, module.weight, module.weight_scale.shape
    rows, columns = shape if len(shape) == 2 else (1, 1)
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    module.weight_scale.data.copy_(scale.view(shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero.view(shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).data.fill_(0.02)


def dense_twin(checkpoint, original, folder):
    shutil.copytree(original, folder)
    tensors = load_file(f"{original}/model.safetensors")
    for name, module in _made.pop(checkpoint).named_modules():
        if hasattr(module, "weight_scale"):
            decompress_module(module)
            assert 0.001 < (module.weight - tensors[f"{name}.weight"]).norm() / module.weight.norm() < 0.25
            tensors[f"{name}.weight"] = module.weight.data.contiguous()
    save_file(tensors, folder / "model.safetensors")
    return folder


def check_gradients(checkpoint, twin, tmp_path, examples=None, tolerance=1e-4):
    examples = examples or tiny.forest()
    adapter = tiny.random_adapter(twin, tmp_path / "adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    (tmp_path / "adapter/adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": str(checkpoint)})
    )
    sizes = {}
    for mode in ("none", "dequantize", "nf4"):
        stock = tiny.stock_tuned(twin, adapter, kind="nf4" if mode == "nf4" else "none")
        tiny.stock_loss(stock, examples)
        engine = prepared(adapter, quantization=mode)
        assert str(engine.paths) == "packed"
        assert tiny.worst_error(our_gradients(engine, examples)[1], tiny.gradients(stock)) < tolerance, mode
        sizes[mode] = stored_size(engine.model)
    return sizes
