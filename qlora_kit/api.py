"""The verbs. Each checks its arguments first, and only then imports torch, which takes seconds."""

from __future__ import annotations

import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from qlora_kit.config import Column, ComputeDtype, ConfigLike, QuantizationType, load_config
from qlora_kit.console import say
from qlora_kit.errors import UserError

if TYPE_CHECKING:
    from qlora_kit.evaluation.comparison import Comparison
    from qlora_kit.evaluation.results import Evaluation
    from qlora_kit.exporting.exporter import Export
    from qlora_kit.loaded import Loaded, Stored
    from qlora_kit.training.inspection import Inspection
    from qlora_kit.training.memory import MemoryReport
    from qlora_kit.training.run import Run

    Model = str | os.PathLike[str] | Loaded  # a run, an adapter, a model folder or a hub id

FORMATS = ("merged", "fp8", "gguf")
ONTO = ("dequantized", "original")


def init(folder: str | os.PathLike[str] = ".") -> Path:
    """Write a starter config and its sample data, and return the config's path."""
    files = [Path(__file__).with_name("starter") / name for name in ("llama.yaml", "orders.jsonl")]
    if taken := [file.name for file in files if Path(folder, file.name).exists()]:
        raise UserError(f"{Path(folder, taken[0])} already exists, and nothing is overwritten.")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, Path(folder, file.name))
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}.") from None
    return Path(folder, files[0].name)


def train(config: ConfigLike, *overrides: str, restart: bool = False, base: Loaded | None = None) -> Run:
    """Fine-tune, or resume. `config` is a YAML file or a dict; `base`, from `load`, saves loading the model again."""
    checked = load_config(config, overrides)
    with _quiet():
        from qlora_kit.evaluation.evaluator import Evaluator
        from qlora_kit.training import trainer

        return trainer.train(checked, restart, base, lambda model: Evaluator(checked.tasks, model))


def inspect(config: ConfigLike, *overrides: str) -> Inspection:
    """What will be learned. Loads no weights."""
    checked = load_config(config, overrides)
    with _quiet():
        import torch

        from qlora_kit.training.inspection import Inspection
        from qlora_kit.training.job import Job

        return Inspection(Job(checked, torch.device("cpu")))


def plan(config: ConfigLike, *overrides: str, device: str | None = None, processes: int = 1) -> MemoryReport:
    """Whether the job fits, and its memory by part. Loads no weights, and `device` need not be present."""
    checked = load_config(config, overrides)
    _one_of("device", device or "cpu", ("cpu", "cuda"))
    _at_least("processes", processes, 1)
    with _quiet():
        from qlora_kit.training import memory

        return memory.plan(checked, device, processes)


def load(model: Model, *, fp8_kernels: bool = False, **loading: Any) -> Loaded:
    """A model in memory, for the other functions. `loading` is `quantization`, `dtype` and `trust_remote_code`."""
    with _quiet():
        return _find(model, **loading).load(fp8_kernels)


def eval(
    model: Model,
    tasks: str | Sequence[str | os.PathLike[str]],
    *,
    limit: int | None = None,
    shots: int = 0,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    with_base: bool = True,
    fp8_kernels: bool = False,
    **loading: Any,
) -> Evaluation:
    """Score a model on files and on lm-evaluation-harness tasks; and if it has an adapter, its base too."""
    names = [name.strip() for name in tasks.split(",")] if isinstance(tasks, str) else [os.fspath(t) for t in tasks]
    _check_reading(limit, columns)
    _at_least("shots", shots, 0)
    with _quiet():
        from qlora_kit.evaluation.evaluator import Evaluator

        stored = _find(model, **loading)
        return Evaluator(names, stored, shots, limit, columns, system)(stored.load(fp8_kernels), with_base)


def compare(
    first: Model,
    second: Model,
    data: str | os.PathLike[str],
    *,
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    quantization: str | None = None,
    **loading: Any,
) -> Comparison:
    """How far the second model's predictions are from the first's. `quantization` applies to the second."""
    _check_reading(limit, columns)
    with _quiet():
        from qlora_kit.evaluation import comparison
        from qlora_kit.evaluation.tasks import read_corpus

        one, other = _find(first, **loading), _find(second, quantization, **loading)
        corpus = read_corpus(
            os.fspath(data), one if one.record or not other.record else other, limit, columns or {}, system
        )
        return comparison.compare(one.load(), other.load(), corpus)


def chat(
    model: Model,
    prompt: str | list[dict[str, Any]] | None = None,
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0,
    stream: bool = False,
    **loading: Any,
) -> str:
    """The answer to a prompt or to a list of messages. Without either, it converses on standard input."""
    _at_least("max_new_tokens", max_new_tokens, 1)
    _at_least("temperature", temperature, 0)
    with _quiet():
        from qlora_kit.evaluation.chatting import Chat

        talk = Chat(load(model, **loading), system, max_new_tokens, temperature, stream or prompt is None)
        return talk.interactive() if prompt is None else talk.once(prompt)


def export(
    run: Model,
    destination: str | os.PathLike[str],
    format: str = "merged",
    *,
    gguf_type: str = "Q8_0",
    onto: str = "dequantized",
    check: bool = True,
    trust_remote_code: bool = False,
) -> Export:
    """Merge the adapter into its base, and write one standalone model. It needs no GPU."""
    _one_of("format", format, FORMATS)
    _one_of("onto", onto, ONTO)
    with _quiet():
        from qlora_kit.exporting import exporter

        stored = _find(run, trust_remote_code=trust_remote_code)
        stored = stored.on("cpu", stored.record.quantization.compute_dtype if stored.record else "float32")
        return exporter.export(
            stored, Path(destination).expanduser(), format, gguf_type.upper(), onto == "original", check
        )


def _find(
    model: Model, quantization: str | None = None, dtype: str | None = None, trust_remote_code: bool = False
) -> Stored:
    _one_of("quantization", quantization or "auto", get_args(QuantizationType))
    _one_of("dtype", dtype or "auto", get_args(ComputeDtype))
    from qlora_kit.loaded import Stored
    from qlora_kit.model.device import processes

    if not isinstance(model, Stored):
        return Stored.find(model, processes().device, quantization, dtype, trust_remote_code)
    if quantization or dtype:
        raise UserError("A loaded model's quantization and dtype are fixed. Pass them to `load`.")
    return model


def _check_reading(limit: int | None, columns: Mapping[str, str] | None) -> None:
    _at_least("limit", 1 if limit is None else limit, 1)
    for field in columns or ():
        _one_of("a key of columns", field, get_args(Column))


def _one_of(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"{name} is one of {', '.join(choices)}; got '{value}'.")


def _at_least(name: str, value: float, least: int) -> None:
    if not value >= least:
        raise UserError(f"{name} must be at least {least}; got {value}.")


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' load reports and bars speak of steps that the user didn't take. What matters in them is raised."""
    if "torch" not in sys.modules and sys.stderr.isatty():
        say("Starting PyTorch.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        warnings.filterwarnings("ignore", "IProgress not found")
        import qlora_kit.model  # noqa: F401, I001 - it must come before anything that imports bitsandbytes
        from transformers.utils import logging

        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            logging.set_tqdm_hook(hook)
