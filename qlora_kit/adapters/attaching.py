"""LoRA adapters, made, saved and loaded by PEFT."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from torch import nn
from transformers.pytorch_utils import Conv1D

from qlora_kit.adapters.targets import targeted_layers
from qlora_kit.config import Lora
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo
from qlora_kit.weights.base import Base

WEIGHTS = "adapter_model.safetensors"


def new_adapter(model: nn.Module, base: Base, lora: Lora, new_ids: Sequence[int], seed: int) -> PeftModel:
    """`new_ids` are the tokens whose embedding and head rows are trained as well."""
    layers = targeted_layers(base, lora.target_modules)
    leaves = {name.rpartition(".")[2] for name in layers}
    is_whole = all(name in layers for name, _ in base.skeleton.named_modules() if name.rpartition(".")[2] in leaves)
    make_room(model, new_ids)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = (embedding,) if head.weight is embedding.weight else (embedding, head)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        target_modules=sorted(leaves if is_whole else layers),
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in layers),
        trainable_token_indices={n: list(new_ids) for n, m in model.named_modules() if m in ends} if new_ids else None,
    )
    with torch.random.fork_rng(devices=[]):  # PEFT draws on the host, so every device starts alike
        torch.default_generator.manual_seed(seed)
        return _attach(model, config, base)


@contextmanager
def removed_afterwards(model: nn.Module) -> Iterator[None]:
    """However this ends, the model is then as it was, and can take another adapter.

    PEFT's own `unload` would leave the trained token rows merged into the embeddings.
    """
    size = model.get_input_embeddings().num_embeddings
    children = [(parent, name, child) for parent in model.modules() for name, child in parent.named_children()]
    try:
        yield
    finally:
        for parent, name, child in children:
            parent.register_module(name, child)
        vars(model).pop("peft_config", None)
        if model.get_input_embeddings().num_embeddings != size:
            _resize(model, size)
        model.requires_grad_(False)


def read_config(adapter: Repo) -> LoraConfig:
    settings = adapter.json("adapter_config.json")
    if settings.get("peft_type") != "LORA":
        raise UserError(f"'{adapter.name}' is not a LoRA adapter: it needs an adapter_config.json of that type.")
    return LoraConfig.from_peft_type(**settings)


def load_adapter(model: nn.Module, base: Base, adapter: Repo, dropout: float = 0) -> PeftModel:
    """On a model without weights, the adapter's are loaded all the same."""
    config, weights = read_config(adapter), read_weights(adapter)
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise UserError(f"'{adapter.name}' was trained on base weights changed by {config.init_lora_weights}.")
    config.inference_mode, config.lora_dropout = False, dropout
    make_room(model, trained_ids(config))
    try:
        tuned = _attach(model, config, base)
    except ValueError as error:
        raise UserError(f"The adapter '{adapter.name}' doesn't match {base.repo.name}: {error}") from None
    has_embeddings = any(
        name.endswith(("embed_tokens.weight", "lm_head.weight", "base_layer.weight")) for name in weights
    )
    expected = get_peft_model_state_dict(tuned, save_embedding_layers=False)
    known = get_peft_model_state_dict(tuned, save_embedding_layers=True) if has_embeddings else expected
    problems = [f"it lacks {name}" for name in expected if name not in weights]
    problems += [
        f"the model has no place for {n}" for n, w in weights.items() if n not in known or known[n].shape != w.shape
    ]
    if problems:
        raise UserError(f"The adapter '{adapter.name}' doesn't match {base.repo.name}: {problems[0]}.")
    set_peft_model_state_dict(tuned, weights)
    return tuned


def read_weights(adapter: Repo) -> dict[str, torch.Tensor]:
    path = adapter.file(WEIGHTS)
    if path is None:
        raise UserError(f"'{adapter.name}' has no {WEIGHTS}.")
    try:
        return load_peft_weights(str(path.parent), device="cpu")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete: {error}") from None


def save_adapter(model: PeftModel, folder: Path) -> None:
    model.save_pretrained(str(folder), save_embedding_layers=False)


def trained_ids(config: LoraConfig) -> list[int]:
    ids = config.trainable_token_indices or []
    return sorted({id_ for group in ids.values() for id_ in group}) if isinstance(ids, dict) else list(ids)


def make_room(model: nn.Module, ids: Sequence[int]) -> None:
    size = model.get_input_embeddings().num_embeddings
    if ids and max(ids) >= size:
        _resize(model, max(ids) + 1)
        for weight in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            weight.requires_grad_(False).copy_(with_new_rows(weight[:size], len(weight)))


def _resize(model: nn.Module, size: int) -> None:
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)


def with_new_rows(weight: torch.Tensor, size: int) -> torch.Tensor:
    """A new token's row starts as the mean of the others, so that it is neither likely nor out of reach."""
    return torch.cat([weight, weight.mean(0).expand(size - len(weight), -1)])


def _attach(model: nn.Module, config: LoraConfig, base: Base) -> PeftModel:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|base_model_name_or_path|fan_in_fan_out).*")
        tuned = get_peft_model(model, config, revision=base.repo.revision)
    for module in tuned.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.requires_grad and parameter.is_meta:
                module.register_parameter(name, nn.Parameter(torch.empty(parameter.shape)))
            elif parameter.requires_grad:
                parameter.data = parameter.data.float()
    return tuned.eval()  # for good: the frozen base's own dropout stays off, and the paths switch the adapters'
