"""LoRA adapters, made, saved and loaded by PEFT."""

__lazy_modules__ = ["peft", "peft.tuners.lora.layer", "peft.utils"]

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from qlora_kit.adapters.applying import magnitudes_of, projection_of
from qlora_kit.adapters.on_experts import apply_as_factors
from qlora_kit.adapters.own_weights import OwnWeights
from qlora_kit.adapters.renaming import own_name, targets_of, with_own_names
from qlora_kit.adapters.targets import expert_rank, targeted_layers, targeted_stacks
from qlora_kit.config import Lora
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo
from qlora_kit.kernels.dora import lengths
from qlora_kit.weights.base import Base
from qlora_kit.weights.quantized import shapes_only

WEIGHTS = "adapter_model.safetensors"


def new_adapter(model: nn.Module, base: Base, lora: Lora, new_ids: Sequence[int], seed: int) -> PeftModel:
    """`new_ids` are the tokens whose embedding and head rows are trained as well."""
    layers = targeted_layers(base, lora.target_modules)
    resize_vocabulary(model, max([model.get_input_embeddings().num_embeddings, *(id_ + 1 for id_ in new_ids)]))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = (embedding,) if head.weight is embedding.weight else (embedding, head)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=_tidy(lora.alpha),
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in layers),
        trainable_token_indices={n: list(new_ids) for n, m in model.named_modules() if m in ends} if new_ids else None,
        **targets_of(base, list(layers)),
        **_on_experts(base, lora),
    )
    with torch.random.fork_rng(devices=[]):  # PEFT draws on the host, so every device starts alike
        torch.default_generator.manual_seed(seed)
        tuned = _attach(model, config, base, {}, lora.dropout)
    for module in tuned.modules():  # PEFT rounds the first magnitudes to 16 bits, which would change the model
        if (magnitudes := magnitudes_of(module)) is not None:
            magnitudes.data.copy_(lengths(projection_of(module, torch.Generator()), base.dtype))
    return tuned


def _on_experts(base: Base, lora: Lora) -> dict[str, Any]:
    """Their alpha gives them the other layers' scale, since servers know only one."""
    stacks, rank = targeted_stacks(base, lora.target_modules), expert_rank(base, lora)
    names = sorted({".".join(name.split(".")[-2:]) for name in stacks})
    parameters = [name for name, _ in base.skeleton.named_parameters() if name.endswith(tuple(f".{n}" for n in names))]
    alpha = lora.alpha * (rank / lora.r) ** (0.5 if lora.rslora else 1)
    return {
        "target_parameters": (names if set(parameters) == set(stacks) else sorted(stacks)) or None,
        "rank_pattern": dict.fromkeys(names, rank),
        "alpha_pattern": dict.fromkeys(names, _tidy(alpha)),
    }


def _tidy(number: float) -> float:
    return int(number) if number == int(number) else number


@contextmanager
def removed_afterwards(model: nn.Module) -> Iterator[None]:
    """However this ends, the model is then as it was, and can take another adapter.

    PEFT's own `unload` would leave the trained token rows merged into the embeddings.
    """
    size = model.get_input_embeddings().num_embeddings
    children = [(parent, name, child) for parent in model.modules() for name, child in parent.named_children()]
    parameters = [(m, name, p, p.data) for m in model.modules() for name, p in m.named_parameters(recurse=False)]
    try:
        yield
    finally:
        for parent, name, child in children:
            parent.register_module(name, child)
        vars(model).pop("peft_config", None)
        model.get_input_embeddings().num_embeddings = (
            model.vocab_size
        ) = model.config.get_text_config().vocab_size = size
        for module, name, parameter, data in parameters:
            parameter.data = data
            module.register_parameter(name, parameter)
        model.requires_grad_(False)


@contextmanager
def without_adapter(tuned: PeftModel) -> Iterator[None]:
    with tuned.disable_adapter(), tuned.own_weights.set_aside():
        yield


def read_config(adapter: Repo) -> LoraConfig:
    settings = adapter.json("adapter_config.json")
    if settings.get("peft_type") != "LORA":
        raise UserError(f"'{adapter.name}' is not a LoRA adapter: it needs an adapter_config.json of that type.")
    config = LoraConfig.from_peft_type(**settings)
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise UserError(f"'{adapter.name}' was trained on base weights changed by {config.init_lora_weights}.")
    return config


def load_adapter(model: nn.Module, base: Base, adapter: Repo, dropout: float = 0) -> PeftModel:
    """On a model without weights, the adapter's are loaded all the same."""
    config = read_config(adapter)
    weights = with_own_names(base, config, read_weights(adapter))
    config.inference_mode = False
    resize_vocabulary(model, vocabulary_of(base, config, read_shapes(adapter)))
    try:
        tuned = _attach(model, config, base, weights, dropout)
    except ValueError as error:
        raise UserError(f"The adapter '{adapter.name}' doesn't match {base.repo.name}: {error}") from None
    expected = get_peft_model_state_dict(tuned, save_embedding_layers=False)
    known = expected | tuned.own_weights.tensors()
    problems = [f"it lacks {name}" for name in expected if name not in weights]
    problems += [
        f"the model has no place for {n}" for n, w in weights.items() if n not in known or known[n].shape != w.shape
    ]
    if problems:
        raise UserError(f"The adapter '{adapter.name}' doesn't match {base.repo.name}: {problems[0]}.")
    for name, tensor in expected.items():  # PEFT's own loading renames the keys of a few families, and loses them
        tensor.copy_(weights[name])
    return tuned


def read_weights(adapter: Repo) -> dict[str, torch.Tensor]:
    with _opened(adapter) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


def fingerprint_of(adapter: Repo) -> str:
    digest = xxhash.xxh3_128()
    for _, tensor in sorted(read_weights(adapter).items()):
        digest.update(tensor.flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def read_shapes(adapter: Repo) -> dict[str, list[int]]:
    with _opened(adapter) as file:
        return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}


@contextmanager
def _opened(adapter: Repo) -> Iterator[Any]:
    path = adapter.file(WEIGHTS)
    if path is None:
        raise UserError(f"'{adapter.name}' has no {WEIGHTS}.")
    try:
        yield safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete: {error}") from None


def save_adapter(tuned: PeftModel, folder: Path) -> None:
    tuned.save_pretrained(str(folder), save_embedding_layers=False)
    if own := tuned.own_weights.tensors():
        save_file(load_file(folder / WEIGHTS, backend="pread") | own, folder / WEIGHTS, {"format": "pt"})


def trained_ids(config: LoraConfig) -> list[int]:
    ids = config.trainable_token_indices or []
    return sorted({id_ for group in ids.values() for id_ in group}) if isinstance(ids, dict) else list(ids)


def vocabulary_of(base: Base, config: LoraConfig, shapes: dict[str, list[int]]) -> int:
    """The adapter's, which may have more tokens than its base, or fewer."""
    ends = (base.skeleton.get_input_embeddings(), base.skeleton.get_output_embeddings())
    names = [name for name, module in base.skeleton.named_modules() if module in ends]
    wrappers = ("", ".base_layer", ".token_adapter.base_layer")
    keys = [f"base_model.model.{name}{wrapper}.weight" for name in names for wrapper in wrappers]
    rows = [shape[0] for key, shape in shapes.items() if own_name(base, key) in keys] or [ends[0].num_embeddings]
    return max([*rows, *(id_ + 1 for id_ in trained_ids(config))])


def resize_vocabulary(model: nn.Module, size: int) -> None:
    before = model.get_input_embeddings().num_embeddings
    if size == before:
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    for weight in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        weight.requires_grad_(False).copy_(with_rows(weight[:before], size))


def with_rows(weight: torch.Tensor, size: int) -> torch.Tensor:
    """A new token's row starts as the mean of the others, so that it is neither likely nor out of reach."""
    if size <= len(weight):
        return weight[:size]
    return torch.cat([weight, weight.mean(0).expand(size - len(weight), -1)])


def _attach(
    model: nn.Module, config: LoraConfig, base: Base, weights: dict[str, torch.Tensor], dropout: float
) -> PeftModel:
    config.lora_dropout = 0 if config.target_parameters else dropout  # PEFT refuses the two together
    with warnings.catch_warnings(), shapes_only(model, base.backend.device):
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|base_model_name_or_path|fan_in_fan_out).*")
        tuned = get_peft_model(model, config, revision=base.repo.revision)
    tuned.own_weights = OwnWeights(tuned, weights)
    apply_as_factors(tuned)
    for module in list(tuned.modules()):
        if dropout != config.lora_dropout and isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper):
            module.lora_dropout["default"] = nn.Dropout(dropout)
        if isinstance(module, ModulesToSaveWrapper):
            _compute_in_float32(module.modules_to_save["default"], base.dtype)
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.requires_grad and parameter.is_meta:
                module.register_parameter(name, nn.Parameter(torch.empty(parameter.shape)))
            elif parameter.requires_grad:
                parameter.data = parameter.data.float()
    for tower in base.towers:  # another trainer's adapters there are kept as they are
        model.get_submodule(tower).requires_grad_(False)
    return tuned.eval()  # for good: the frozen base's own dropout stays off, and the paths switch the adapters'


def _compute_in_float32(module: nn.Module, dtype: torch.dtype) -> None:
    """A module that is trained whole has float32 weights, in a model that computes in `dtype`."""

    def cast(value: Any, to: torch.dtype) -> Any:
        return value.to(to) if torch.is_tensor(value) and value.is_floating_point() else value

    module.register_forward_pre_hook(lambda _, inputs: tuple(cast(x, torch.float32) for x in inputs))
    module.register_forward_hook(lambda _, inputs, output: cast(output, dtype))
