"""`qlora-kit eval`: run tasks on a model and, if it has an adapter, on its base."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from qlora_kit import atomic
from qlora_kit.console import say
from qlora_kit.data.reading.files import SUFFIXES, suffix, uncompressed
from qlora_kit.errors import UserError
from qlora_kit.evaluation.answering import Answers
from qlora_kit.evaluation.reading import HowToRead
from qlora_kit.evaluation.results import Evaluation, TaskResult
from qlora_kit.evaluation.tasks import HowToScore, file_task
from qlora_kit.models import LoadedModel, ModelSource

SETS = {"qlora": ["winogrande", "hellaswag", "piqa", "arc_easy", "arc_challenge"]}  # the paper's zero-shot tasks


class Evaluator:
    def __init__(self, tasks: Sequence[str], model: ModelSource, how: HowToRead, scoring: HowToScore):
        """Tasks are read and checked here, before the model's weights load."""
        shots, names = scoring.shots, [name for task in tasks for name in SETS.get(task, [task])]
        if not names or not all(names):
            raise UserError("Name at least one task: a file, or a task of lm-evaluation-harness.")
        paths = [name for name in names if suffix(Path(name)) in SUFFIXES]
        self.files = {uncompressed(Path(path)).stem: file_task(path, model, how, scoring) for path in paths}
        by_name = [name for name in names if name not in paths]
        if len(self.files.keys() | set(by_name)) < len(names):
            raise UserError("Two tasks have the same name; a file's is its stem.")
        if scoring.metric and not any(isinstance(task, Answers) for task in self.files.values()):
            raise UserError("A metric judges the answers to a file of conversations, and none of the tasks is one.")
        self.harness = None
        if by_name:
            if not find_spec("lm_eval"):
                raise UserError(f"'{by_name[0]}' is no data file. For the harness's tasks: pip install lm-eval")
            from qlora_kit.evaluation.harness import HarnessTasks

            zero_shot = [name for task in tasks for name in SETS.get(task, ()) if shots is None]
            self.harness = HarnessTasks({name: 0 if name in zero_shot else shots for name in by_name}, how.limit)
        system = model.system if how.system is None else how.system
        self.settings = {"shots": shots, "limit": how.limit, "system": system}

    def __call__(self, model: LoadedModel, with_base: bool = True) -> Evaluation:
        if model.engine.paths.rejected:
            say(f"The path is {model.engine.paths}.")
        shared = {"bos": bool(model.chat.bos), "quantization": model.base.quantization.model_dump()}
        step = model.source.provenance.step if model.source.provenance else None
        evaluation = Evaluation(self._run(model), settings=self.settings | shared | {"step": step})
        if model.adapted and with_base:
            say("Now the base: the same weights, tokenizer and prompts, without the adapter.")
            with model.without_adapter():
                evaluation.base = self._run(model)
        if model.source.run:
            try:
                _save(evaluation, model.source.run / "eval")
            except UserError as error:  # the scores can still be shown
                say(str(error))
        return evaluation

    def figures(self, model: LoadedModel) -> dict[str, float]:
        """Of the model as it is, in the midst of training. Nothing is saved."""
        return Evaluation(self._run(model)).figures()

    def _run(self, model: LoadedModel) -> dict[str, TaskResult]:
        return {name: task(model) for name, task in self.files.items()} | (self.harness(model) if self.harness else {})


def _save(evaluation: Evaluation, parent: Path) -> None:
    """Each evaluation gets a new numbered folder."""
    folder = atomic.next_number(parent)
    with atomic.staged(folder) as stage:
        stage.mkdir()
        (stage / "results.json").write_text(json.dumps(evaluation.to_json(), indent=2))
        for task, result in evaluation.tuned.items():
            base = evaluation.base[task].examples if evaluation.base else [None] * len(result.examples)
            lines = [
                json.dumps(tuned | {"base": other}, default=str)
                for tuned, other in zip(result.examples, base, strict=True)
            ]
            (stage / f"{task}.jsonl").write_text("".join(f"{line}\n" for line in lines))
    say(f"The results for each example are in {folder}.")
