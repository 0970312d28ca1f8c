"""lm-evaluation-harness tasks, through a back end that scores on packs."""

import difflib
from collections import defaultdict
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.model import LM
from lm_eval.api.samplers import ContextSampler
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from qlora_kit.errors import UserError
from qlora_kit.evaluation.results import Measure, TaskResult
from qlora_kit.evaluation.scoring import answers, continuation, encode, loglikelihoods, opening_token
from qlora_kit.models import LoadedModel

SEED = 1234  # the harness's own


class PackedLM(LM):
    def __init__(self, model: LoadedModel):
        super().__init__()
        self.model, self.window = model, model.base.context

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return loglikelihoods(self.model, [request.args for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        owners, examples = [], []
        for index, ids in enumerate(encode(self.model.chat, [request.args[0] for request in requests])):
            for window in get_rolling_token_windows(ids, opening_token(self.model), self.window, 1):
                owners.append(index)
                context, ending = make_disjoint_window(window)
                examples.append(continuation(context, ending, self.window))
        sums = [logprobs.sum(dtype=float) for logprobs, _ in self.model.engine.score(examples)]
        return np.bincount(owners, sums, len(requests)).tolist()

    def generate_until(self, requests: list[Any]) -> list[str]:
        groups, results = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            settings = normalize_gen_kwargs(request.args[1])
            if settings["do_sample"]:
                raise UserError(
                    f"The task {request.task_name} samples its answers, and only greedy decoding is supported."
                )
            groups[tuple(settings["until"]), min(settings["max_gen_toks"], self.window - 1)].append(index)
        for (stops, length), indices in groups.items():
            prompts = [
                ids[length - self.window :] for ids in encode(self.model.chat, [requests[i].args[0] for i in indices])
            ]
            for index, (text, _) in zip(indices, answers(self.model, prompts, length, stops), strict=True):
                results[index] = postprocess_generated_text(text, list(stops), None)
        return results


class _SameShots(ContextSampler):
    """The harness draws new shots for each question. With one draw for all, they are computed once."""

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        self.set_rnd(SEED)
        return super().sample(*args, **kwargs)


class HarnessTasks:
    def __init__(self, shots: dict[str, int | None], limit: int | None):
        """Names of tasks or groups, or paths of task files in the harness's YAML. Shots of None are its own."""
        names, self.limit = list(shots), limit
        by_name = [name for name in names if not Path(name).is_file()]
        manager = TaskManager(include_defaults=bool(by_name))  # indexing its own tasks takes seconds
        if unknown := [name for name in by_name if name not in manager.all_tasks]:
            nearest = difflib.get_close_matches(unknown[0], manager.all_tasks, n=3)
            raise UserError(
                f"'{unknown[0]}' is neither a file nor a harness task. Nearest: {', '.join(nearest) or 'none'}."
            )
        try:
            self.loaded = manager.load(names)
        except Exception as error:  # from the hub, datasets, or a task's own code
            raise UserError(f"Can't load the tasks {', '.join(names)}: {error}") from None
        shots_of_others = max(filter(None, shots.values()), default=None if None in shots.values() else 0)  # in groups
        for name, task in self.loaded["tasks"].items():
            if task.get_config("unsafe_code"):
                raise UserError(f"The task {name} runs code that the model writes, which qlora-kit doesn't do.")
            own, wanted = task.get_config("num_fewshot"), shots.get(name, shots_of_others)
            task.set_config("num_fewshot", own or 0 if wanted is None or own == 0 else wanted)  # 0 forbids shots
            if type(getattr(task, "sampler", None)) is ContextSampler:
                task.sampler = _SameShots(task.sampler.df)

    def __call__(self, model: LoadedModel) -> dict[str, TaskResult]:
        output = lm_eval.evaluate(PackedLM(model), self.loaded, self.limit, bootstrap_iters=0, log_samples=True)
        results = {}
        for task, figures in output["results"].items():
            samples, measures = output["samples"].get(task, []), {}
            for key, value in figures.items():
                metric, comma, kept = key.partition(",")
                if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                    each = [sample.get(metric) for sample in samples if sample["filter"] == kept]
                    is_mean = each and all(np.isscalar(x) for x in each) and np.isclose(np.mean(each), value)  # type: ignore[arg-type]
                    measures[key.removesuffix(",none")] = Measure.of(each) if is_mean else float(value)
            examples = [
                {"row": sample["doc_id"] + 1, "target": sample["target"], "responses": sample["filtered_resps"]}
                | {metric: sample[metric] for metric in sample["metrics"]}
                for sample in samples
                if sample["filter"] == samples[0]["filter"]
            ]
            results[task] = TaskResult(
                measures,
                examples,
                "raw text" + (f", {output['n-shot'][task]} shots" if task in output["n-shot"] else ""),
            )
        return results
