"""The typed config: defaults, overridden by a YAML file, overridden by dotted `key=value` words.

Nothing heavy is imported here, so that a mistake is reported at once. docs/configuration.md describes each key.
"""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from qlora_kit.errors import UserError


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _listed(value: Any) -> Any:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def _plain(value: Any) -> Any:
    """YAML reads 2027-01-04 as a date, and a template takes it as text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, date) else value


def _quoted(value: Any) -> Any:
    if isinstance(value, dict) and None in value.values():
        raise ValueError('a template must be in quotes, like "{Body}"')
    return str(value) if isinstance(value, int) else value  # a column may be named 2024


Whole = Annotated[int, BeforeValidator(_no_bool)]
Number = Annotated[float, BeforeValidator(_no_bool)]
Steps = Annotated[Whole, Field(gt=0, le=10**9)]
Words = Annotated[list[str], BeforeValidator(_listed)]
Value = Annotated[JsonValue, BeforeValidator(_plain)]
Column = Literal["messages", "prompt", "input", "completion", "rejected", "label", "text", "system", "tools"]
NamedColumns = dict[Column, Annotated[str | dict[str, Value], BeforeValidator(_quoted)]]  # a name or a template
MOST_WEIGHT_RATIO = 10_000
TEXT_WINDOW = 2048  # tokens of plain text in one example, unless data.max_length says otherwise
QuantizationType = Literal["auto", "nf4", "fp4", "dequantize", "none"]
ComputeDtype = Literal["auto", "bfloat16", "float16", "float32"]


METRIC = r"exact|json|number|tool|.+\.py:\w+"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class Quantization(Section):
    type: QuantizationType = "auto"
    block_size: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096] = 64
    double_quant: bool = True
    rounding: Literal["nearest", "calibrated"] = "nearest"
    compute_dtype: ComputeDtype = "auto"


class Lora(Section):
    r: Annotated[Whole, Field(gt=0, le=4096)] = 16
    alpha: Annotated[Number, Field(gt=0, le=10**5)] = 32
    dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    target_modules: Annotated[Words, Field(min_length=1)] = ["all-linear"]
    expert_r: Annotated[Whole, Field(gt=0, le=4096)] | None = None
    rslora: bool = False
    dora: bool = False
    init_from: str | None = None


class Source(Section):
    path: Annotated[str, Field(min_length=1)]
    weight: Annotated[Number, Field(ge=1e-9, le=10**9)] | None = None
    columns: NamedColumns = {}
    encoding: str = "utf-8-sig"
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    rows: Any = Field(default=None, exclude=True, repr=False)  # a list, a Dataset or a DataFrame, passed in Python


def _sources(value: Any, info: ValidationInfo) -> Any:
    items = list(value) if isinstance(value, list | tuple) else [value]
    first = items[0] if items and isinstance(value, list) else None
    is_rows = isinstance(first, list) or (isinstance(first, dict) and not first.keys() <= Source.model_fields.keys())
    if (
        hasattr(value, "column_names")
        or hasattr(value, "iloc")
        or (is_rows and not (info.context or {}).get("from_file"))
    ):
        return [{"path": "<rows>", "rows": value}]
    return [{"path": str(item)} if isinstance(item, str | Path) else item for item in items]


Sources = Annotated[list[Source], Field(min_length=1), BeforeValidator(_sources)]


class Data(Section):
    train: Sources
    eval: Sources | float | None = None
    columns: NamedColumns = {}
    ignore: Words = []
    system: str | None = None
    max_length: Annotated[Whole, Field(ge=2, le=2**24)] | None = None
    too_long: Literal["stop", "drop", "truncate"] = "stop"
    learn: Literal["answers", "all"] = "answers"
    chat_template: str = "auto"
    template_args: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Value] = {}
    added_tokens: list[Annotated[str, Field(min_length=1)]] = []

    @field_validator("train")
    @classmethod
    def _can_be_mixed(cls, sources: list[Source]) -> list[Source]:
        weights = [source.weight or 1 for source in sources]
        if max(weights) > MOST_WEIGHT_RATIO * min(weights):
            raise ValueError(f"no source's weight may be more than {MOST_WEIGHT_RATIO:,} times another's")
        return sources

    @field_validator("eval", mode="before")
    @classmethod
    def _is_a_fraction(cls, value: Any) -> Any:
        with suppress(ValueError):
            value = float(value) if isinstance(value, str) else value  # YAML 1.1 reads 1e-2 as text
        if isinstance(value, int | float) and not 0 < value < 1:
            raise ValueError("the fraction to hold out must lie between 0 and 1")
        return value


class Train(Section):
    objective: Literal["auto", "sft", "dpo", "kto", "orpo"] = "auto"
    beta: Annotated[Number, Field(gt=0, le=100)] = 0.1
    batch_size: Annotated[Whole, Field(gt=0, le=10**6)] = 16
    epochs: Annotated[Number, Field(ge=1e-6, le=10**6)] = 1
    max_steps: Steps | None = None
    learning_rate: Annotated[Number, Field(gt=0, le=1)] = 2e-4
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Annotated[Number, Field(ge=0, le=10**9)] = 0.03
    max_grad_norm: Annotated[Number, Field(gt=0, le=10**9)] | None = 1.0
    weight_decay: Annotated[Number, Field(ge=0, le=100)] = 0.0
    optimizer: Literal["paged_adamw_32bit", "paged_adamw_8bit", "adamw"] = "paged_adamw_32bit"
    shuffle: bool = True
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    eval_every: Steps | None = None
    eval_tasks: bool = False
    patience: Steps | None = None
    best_by: str | None = None
    save_every: Steps | None = None
    keep_checkpoints: Steps | None = 2  # so that a damaged one has another behind it
    memory_limit: ByteSize | None = None
    shard_base: bool = False
    samples: Annotated[Whole, Field(ge=0, le=1000)] = 3

    @property
    def runs_tasks(self) -> bool:
        """At each validation."""
        return self.eval_tasks or bool(self.best_by)

    @field_validator("memory_limit")
    @classmethod
    def _has_a_unit(cls, value: ByteSize | None) -> ByteSize | None:
        if value is not None and not 2**20 <= value <= 2**50:
            raise ValueError("give a size with its unit, such as 12GiB, from 1MiB to 1PiB")
        return value


class Wandb(Section):
    project: str | None = None
    entity: str | None = None
    name: str | None = None


class Config(Section):
    model: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    trust_remote_code: bool = False
    output_dir: Annotated[str, Field(min_length=1)] = "runs/default"
    quantization: Quantization = Quantization()
    lora: Lora = Lora()
    data: Data
    train: Train = Train()
    tasks: Words = []
    metric: Annotated[str, Field(pattern=f"^({METRIC})$")] | None = None
    wandb: Wandb = Wandb()

    @field_validator("model", "output_dir", mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        is_path = isinstance(value, Path) or (isinstance(value, str) and value.startswith("~"))
        return str(Path(value).expanduser()) if is_path else value


ConfigLike = str | Path | Mapping[str, Any] | Config


def load_config(source: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """A checked config from a YAML file, a dict or a Config, with `key=value` overrides on top."""
    if isinstance(source, str | os.PathLike):
        values = {"output_dir": f"runs/{Path(source).stem}", **_read_yaml(Path(source))}
    else:
        values = _given(source)
    for override in overrides:
        _override(values, override)
    for name, kind in Config.model_fields.items():
        if _is_section(kind.annotation) and values.get(name) is None:
            values[name] = {}  # a heading with nothing under it
    try:
        config = Config.model_validate(values, context={"from_file": isinstance(source, str | Path)})
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(_explain(error)))) from None
    if config.train.patience and config.data.eval is None and not config.train.best_by:
        raise UserError("train.patience stops on the validation loss, so it needs data.eval; or else train.best_by.")
    if config.train.best_by and not config.train.patience:
        raise UserError("train.best_by names the figure that stops a run early, so it needs train.patience.")
    if (config.train.runs_tasks or config.metric) and not config.tasks:
        raise UserError("train.eval_tasks, train.best_by and metric are about the config's `tasks`, and it has none.")
    return config


def keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    found = {}
    for name, kind in section.model_fields.items():
        if _is_section(kind.annotation):
            found.update(keys(kind.annotation, f"{prefix}{name}."))  # type: ignore[arg-type]
        elif not kind.exclude:
            found[prefix + name] = kind.annotation
    return found


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def _given(source: Mapping[str, Any] | Section) -> dict[str, Any]:
    """A copy of the values that were set, as nested dicts that overrides may change."""
    values = {k: getattr(source, k) for k in source.model_fields_set} if isinstance(source, Section) else source
    return {key: _given(value) if isinstance(value, dict | Section) else value for key, value in values.items()}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"the key '{key.value}' is repeated on line {key.start_mark.line + 1}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"Can't read the config {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys and values, with at least `model` and `data.train`.")
    return values


def _override(values: dict[str, Any], word: str) -> None:
    key, equals, text = word.partition("=")
    if not equals:
        raise UserError(f"An override is written key=value, such as train.max_steps=10; got '{word}'.")
    kind = keys().get(key, str if key.startswith("data.columns.") else None)
    try:  # A text setting is taken as typed: a system prompt may hold colons, and a folder may be named 007.
        value = text if kind in (str, str | None) and text != "null" else yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"Can't read the value of {key}: {error}") from None
    *parents, name = key.split(".")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        elif parent in ("train", "eval") and isinstance(values[parent], str):
            values[parent] = {"path": values[parent]}  # data.train.split=test, on a source given by its path alone
        values = values[parent]
        if not isinstance(values, dict):
            raise UserError(f"Can't set {key}: '{parent}' has no keys under it.")
    values[name] = value


def _explain(error: ValidationError) -> Iterator[str]:
    for problem in error.errors():
        if "float" in problem["loc"]:
            continue  # data.eval was not a number; its other reading has the useful message
        key = ".".join(part for part in problem["loc"] if isinstance(part, str) and "[" not in part)
        if problem["type"] == "extra_forbidden":
            yield f"Unknown config key '{key}'. {_nearest(key)}"
        elif problem["type"] == "missing":
            yield f"The config needs '{key}'."
        else:
            yield f"{key}: {problem['msg'].removeprefix('Value error, ')} (got {problem['input']!r:.80})."


# Other trainers' settings.
_WITHOUT_A_KEY = {
    "accumulation|per_device|micro_batch": (
        "Set train.batch_size to the examples per optimizer step; the kit splits a step as memory demands."
    ),
    "^hub_|push_to_hub": "To publish a run: `qlora-kit export RUN FOLDER --format adapter`, then `hf upload`.",
    "packing|padding_free|checkpointing|flash_att": "The kit decides that by itself, so leave it out.",
    "resume": "To resume, run the same command again.",
}
_OTHER_NAMES = {
    name: key
    for key, names in {
        "model": "base_model model_name model_name_or_path",
        "quantization.type": "load_in_4bit load_in_8bit",
        "quantization.compute_dtype": "bf16 fp16",
        "lora.r": "rank lora_r lora_rank",
        "lora.alpha": "lora_alpha",
        "lora.dropout": "lora_dropout",
        "lora.dora": "use_dora peft_use_dora",
        "train.objective": "rl stage loss_type",
        "train.beta": "rl_beta dpo_beta pref_beta orpo_alpha",
        "data.train": "dataset datasets train_dataset",
        "data.eval": "eval_dataset test_datasets val_set_size",
        "data.max_length": "sequence_len max_seq_length cutoff_len",
        "train.learning_rate": "lr",
        "train.epochs": "num_epochs num_train_epochs",
        "train.schedule": "lr_scheduler lr_scheduler_type",
        "train.warmup": "warmup_steps warmup_ratio",
        "train.eval_every": "eval_steps",
        "train.save_every": "save_steps",
        "train.keep_checkpoints": "save_total_limit",
        "wandb.project": "report_to wandb_project",
    }.items()
    for name in names.split()
}


def _nearest(key: str) -> str:
    name = key.rpartition(".")[2].lower()
    for pattern, advice in _WITHOUT_A_KEY.items():
        if re.search(pattern, name):
            return advice
    if name in _OTHER_NAMES:
        return f"Did you mean '{_OTHER_NAMES[name]}'?"
    known = [*keys(), *Config.model_fields, *keys(Source, "data.train."), *keys(Source, "data.eval.")]
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    if nearest := difflib.get_close_matches(key, elsewhere, n=1, cutoff=0):
        return f"Did you mean '{nearest[0]}'?"
    by_name = {other.rpartition(".")[2]: other for other in reversed(known)}
    if alike := difflib.get_close_matches(name, by_name, n=1, cutoff=0.7):
        beside = key.removesuffix(key.rpartition(".")[2]) + alike[0]
        return f"Did you mean '{beside if beside in known else by_name[alike[0]]}'?"
    return "The manual's configuration page lists every key."
