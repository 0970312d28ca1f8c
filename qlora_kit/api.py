"""The verbs. Each checks its arguments first, and only then imports torch, which takes seconds."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qlora_kit.arguments import checked
from qlora_kit.config import ConfigLike, load_config
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.process import working

if TYPE_CHECKING:
    from qlora_kit.engine.memory.report import MemoryReport
    from qlora_kit.evaluation.comparison import Comparison
    from qlora_kit.evaluation.measures import Metric
    from qlora_kit.evaluation.results import Evaluation, Evaluations
    from qlora_kit.exporting.exporter import Export
    from qlora_kit.models import LoadedModel, ModelSource
    from qlora_kit.training.inspection import Inspection
    from qlora_kit.training.run import Run

    Model = str | os.PathLike[str] | LoadedModel  # a run, an adapter, a model folder or a hub id


@checked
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


@checked
def train(config: ConfigLike, *overrides: str, restart: bool = False, base: LoadedModel | None = None) -> Run:
    """Fine-tune, or resume. `config` is a YAML file or a dict; `base`, from `load`, saves loading the model again."""
    if isinstance(base, str | os.PathLike):
        raise UserError("Here `base` is a model from `load`. To say where the base is, set the config's `model`.")
    settings = load_config(config, overrides)
    from qlora_kit.runs.receipt import Receipt

    receipt = Receipt(settings)
    if not restart and (notice := receipt.notice()):
        from qlora_kit.training.run import Run

        say(notice)
        return Run(receipt.run)
    with working():
        from qlora_kit.training import trainer

        return trainer.train(settings, restart, base, receipt)


@checked
def inspect(config: ConfigLike, *overrides: str) -> Inspection:
    """What will be learned. Loads no weights."""
    settings = load_config(config, overrides)
    with working():
        from qlora_kit.backend import backend_of
        from qlora_kit.training.inspection import Inspection
        from qlora_kit.training.setup import TrainingSetup

        return Inspection(TrainingSetup(settings, backend_of("cpu")))


@checked
def plan(config: ConfigLike, *overrides: str, device: str | None = None, processes: int = 1) -> MemoryReport:
    """Whether the job fits, and its memory by part. Loads no weights, and `device` need not be present."""
    settings = load_config(config, overrides)
    with working():
        from qlora_kit.backend import backend_of, has_gpu
        from qlora_kit.engine.memory.budget import TrainingBudget
        from qlora_kit.engine.memory.report import report
        from qlora_kit.training.setup import TrainingSetup

        setup = TrainingSetup(settings, backend_of(device or ("cuda" if has_gpu() else "cpu")))
        return report(TrainingBudget(setup.workload(), processes))


@checked
def load(model: Model, *, fp8_kernels: bool = False, **loading: Any) -> LoadedModel:
    """A model in memory, for the other functions. `loading` is `quantization`, `dtype`, `base` and
    `trust_remote_code`.
    """
    with working():
        return _loaded(model, _find(model, **loading), fp8_kernels)


@checked
def eval(
    model: Model | Sequence[Model],
    tasks: str | Sequence[str | os.PathLike[str]],
    *,
    metric: Metric = None,
    limit: int | None = None,
    shots: int | None = None,
    max_new_tokens: int | None = None,
    columns: Mapping[str, Any] | None = None,
    ignore: Sequence[str] = (),
    encoding: str | None = None,
    system: str | None = None,
    with_base: bool = True,
    fp8_kernels: bool = False,
    **loading: Any,
) -> Evaluation | Evaluations:
    """Score a model on files and on lm-evaluation-harness tasks; and if it has an adapter, its base too.

    Several models are scored against the first, and without their bases.
    """
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    with working():
        from qlora_kit.backend import release_memory
        from qlora_kit.evaluation.evaluator import Evaluator
        from qlora_kit.evaluation.reading import HowToRead
        from qlora_kit.evaluation.results import Evaluations
        from qlora_kit.evaluation.tasks import HowToScore

        how = HowToRead(limit, columns or {}, _words(ignore), system, encoding)
        sources = [_find(each, **loading) for each in models]
        first_run = next((source for source in sources if source.provenance), sources[0])
        evaluators = [  # a model that we have not trained is asked as the first one that we have
            Evaluator(_words(tasks), source.asked_as(first_run), how, HowToScore(shots, metric, max_new_tokens))
            for source in sources
        ]
        if len(models) == 1:
            return evaluators[0](_loaded(models[0], sources[0], fp8_kernels), with_base)
        results = {}
        for number, (each, source, evaluator) in enumerate(zip(models, sources, evaluators, strict=True), 1):
            name = os.fspath(each) if isinstance(each, str | os.PathLike) else (source.adapter or source.base.repo).name
            name = f"{name} ({number})" if name in results else name
            results[name] = evaluator(_loaded(each, source, fp8_kernels), with_base=False)
            release_memory()
        return Evaluations(results)


@checked
def predict(
    model: Model,
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0,
    seed: int = 0,
    limit: int | None = None,
    columns: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    fp8_kernels: bool = False,
    **loading: Any,
) -> Any:
    """Each row with the model's `prediction`. `data` is a file, a list of prompts or of rows, or a DataFrame.

    It returns a list of rows, or a DataFrame for one. With `out` it writes that file instead, or goes on with it.
    """
    with working():
        from qlora_kit.evaluation.predicting import ADDED, Predictor, Writing
        from qlora_kit.evaluation.reading import HowToRead

        source, how = _find(model, **loading), HowToRead(limit, columns or {}, (), system, encoding)
        given = os.fspath(data) if isinstance(data, os.PathLike) else data
        predictor = Predictor(given, source, how, Writing(max_new_tokens, temperature, seed))
        if out:
            return predictor.to_file(lambda: _loaded(model, source, fp8_kernels), Path(out).expanduser())
        rows = predictor.to_list(_loaded(model, source, fp8_kernels))
        if hasattr(data, "iloc"):
            return data.iloc[:limit].assign(**{name: [row[name] for row in rows] for name in ADDED})
        return rows


@checked
def compare(
    first: Model,
    second: Model,
    data: str | os.PathLike[str],
    *,
    limit: int | None = None,
    columns: Mapping[str, Any] | None = None,
    ignore: Sequence[str] = (),
    encoding: str | None = None,
    system: str | None = None,
    quantization: str | None = None,
    **loading: Any,
) -> Comparison:
    """How far the second model's predictions are from the first's. `quantization` applies to the second."""
    with working():
        from qlora_kit.evaluation import comparison
        from qlora_kit.evaluation.reading import HowToRead

        one, other = _find(first, **loading), _find(second, quantization, **loading)
        trained = other if other.provenance and not one.provenance else one  # it knows the columns and system prompt
        corpus = HowToRead(limit, columns or {}, _words(ignore), system, encoding).corpus(os.fspath(data), trained)
        return comparison.compare(_loaded(first, one), _loaded(second, other), corpus)


@checked
def chat(
    model: Model,
    prompt: str | list[dict[str, Any]] | None = None,
    *,
    system: str | None = None,
    tools: str | os.PathLike[str] | list[dict[str, Any]] | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0,
    seed: int | None = None,
    stream: bool = False,
    fp8_kernels: bool = False,
    **loading: Any,
) -> str:
    """The answer to a prompt or to a list of messages. Without either, it converses on standard input."""
    with working():
        from qlora_kit.evaluation.chatting import Chat, read_tools
        from qlora_kit.evaluation.predicting import Writing

        schemas, writing = read_tools(tools), Writing(max_new_tokens, temperature, seed)
        talk = Chat(load(model, fp8_kernels=fp8_kernels, **loading), system, schemas, writing, stream or prompt is None)
        return talk.interactive() if prompt is None else talk.once(prompt)


@checked
def export(
    run: Model,
    destination: str | os.PathLike[str],
    format: str = "merged",
    *,
    gguf_type: str = "Q8_0",
    onto: str = "dequantized",
    check: bool = True,
    data: str | os.PathLike[str] | None = None,
    columns: Mapping[str, Any] | None = None,
    ignore: Sequence[str] = (),
    encoding: str | None = None,
    base: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """Write one standalone model with the adapter merged in, or the adapter alone. It needs no GPU.

    Below 8 bits it is calibrated on `data`, which by default is the run's own.
    """
    with working():
        from qlora_kit.backend import backend_of
        from qlora_kit.evaluation.reading import HowToRead
        from qlora_kit.exporting import exporter

        source = _find(run, base=base, trust_remote_code=trust_remote_code)
        dtype = source.provenance.quantization.compute_dtype if source.provenance else "float32"
        source = source.on(backend_of("cpu"), dtype)
        how = HowToRead(None, columns or {}, _words(ignore), None, encoding)
        rows = os.fspath(data) if data else None
        recipe = exporter.Recipe(format, gguf_type.upper(), onto == "original", check, rows, how)
        return exporter.export(source, Path(destination).expanduser(), recipe)


def _find(
    model: Model,
    quantization: str | None = None,
    dtype: str | None = None,
    base: Any = None,
    trust_remote_code: bool = False,
) -> ModelSource:
    from qlora_kit.models import LoadedModel, ModelSource
    from qlora_kit.ranks import own_backend

    if isinstance(base, LoadedModel):
        raise UserError("Here `base` is the folder or hub id where an adapter's base model is now.")
    if not isinstance(model, LoadedModel):
        return ModelSource.find(model, own_backend(), quantization, dtype, base, trust_remote_code)
    if quantization or dtype or base:
        raise UserError("A loaded model's quantization, dtype and base are fixed. Pass them to `load`.")
    return model.source


def _loaded(model: Model, source: ModelSource, fp8_kernels: bool = False) -> LoadedModel:
    from qlora_kit.models import LoadedModel

    return model if isinstance(model, LoadedModel) else source.load(fp8_kernels)


def _words(value: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[str]:
    if isinstance(value, str):
        return [word.strip() for word in value.split(",")]
    return [os.fspath(value)] if isinstance(value, os.PathLike) else [os.fspath(word) for word in value]
