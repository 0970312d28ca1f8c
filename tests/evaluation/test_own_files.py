"""A test file is read as the run's training file was."""

import math

import pytest

import qlora_kit
from qlora_kit import UserError

import tiny


def test_one_space_joins_a_context_and_its_continuation(family, tmp_path):
    (tmp_path / "task.csv").write_text("context,continuation\nthe red,river\nthe red, river\nthe red ,river\n")
    examples = qlora_kit.eval(family("llama")[0], [tmp_path / "task.csv"], dtype="float32").tuned["task"].examples
    first, *others = (example["loglikelihoods"][0] for example in examples)
    assert others == pytest.approx([first] * 2, abs=1e-4)


def test_a_long_continuation_is_scored(family, tmp_path):
    rows = [{"context": "the", "continuation": " ".join(tiny.sentences(60))}]
    scores = qlora_kit.eval(family("llama")[0], [tiny.write_jsonl(tmp_path / "task.jsonl", rows)]).results["task"]
    assert -math.inf < scores["loglikelihood"] < -710  # past what a float's exponent holds


def test_the_columns_of_the_run_apply(config, tmp_path):
    (path := tmp_path / "task.csv").write_text("text,answer,short,notes\nred,a long one,yes,Read it twice.\n")
    source = {"path": str(path), "columns": {"prompt": "text", "completion": "short"}}
    config["data"] = {"train": source, "ignore": ["notes"]}
    run = qlora_kit.train(config)
    (example,) = qlora_kit.eval(run, [path]).tuned["task"].examples
    assert example["expected"] == "yes"

    path.write_text("text,true_short\nred,yes\n")
    with pytest.raises(UserError, match="'short', which is not there"):
        qlora_kit.eval(run, [path])
