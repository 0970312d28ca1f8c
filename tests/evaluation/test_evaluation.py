import io
import json

import datasets
import numpy as np
import pytest
import torch
import yaml
from transformers import AutoTokenizer

import qlora_kit
from qlora_kit import UserError
from qlora_kit.cli import main
from qlora_kit.evaluation.evaluator import SETS

import tiny

SENTENCES = tiny.sentences(80, seed=3)
QUESTIONS = [{"query": SENTENCES[n], "choices": SENTENCES[20 + 3 * n : 23 + 3 * n], "gold": n % 3} for n in range(12)]
QUESTIONS += [QUESTIONS[0] | {"query": " ".join(SENTENCES)}, QUESTIONS[1] | {"query": "a space "}]  # past the window
TASKS = {
    "multiple_choice": {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "loglikelihood": {"doc_to_text": "query", "doc_to_target": " {{choices[0]}}"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "query"},
    "generate_until": {
        "doc_to_text": "query",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
    },
}


def harness_task(folder, kind):
    files = {
        "test": tiny.write_jsonl(folder / "questions.jsonl", QUESTIONS),
        "train": tiny.write_jsonl(folder / "shots.jsonl", QUESTIONS[:2]),
    }
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "test_split": "test",
        "fewshot_split": "train",
    }
    (folder / "mine.yaml").write_text(
        yaml.safe_dump(task | {"output_type": kind, "fewshot_config": {"sampler": "first_n"}} | TASKS[kind])
    )
    return str(folder / "mine.yaml")


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize(("kind", "shots"), [*((kind, 0) for kind in TASKS), ("multiple_choice", 2)])
def test_the_same_as_the_harness_own_back_end(tmp_path, kind, shots, bos):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = tiny.make_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(bos=bos), max_position_embeddings=96)
    task, manager = harness_task(tmp_path, kind), TaskManager(include_defaults=False)
    theirs = HFLM(model, dtype="float32", device="cpu")
    expected = lm_eval.simple_evaluate(theirs, tasks=[task], num_fewshot=shots, task_manager=manager, bootstrap_iters=0)
    ours = qlora_kit.eval(model, [task], shots=shots, dtype="float32")
    responses = [example["responses"] for example in ours.tuned["mine"].examples]
    wanted = [sample["filtered_resps"] for sample in expected["samples"]["mine"]]
    assert (
        responses == wanted
        if kind == "generate_until"
        else np.abs(np.subtract(responses, wanted, dtype=float)).max() < 1e-3
    )
    scores = {
        key.removesuffix(",none"): v
        for key, v in expected["results"]["mine"].items()
        if "," in key and "stderr" not in key
    }
    assert {name: ours.results["mine"][name] for name in scores} == pytest.approx(scores, rel=1e-4)
    if kind == "multiple_choice" and not shots:
        own = qlora_kit.eval(model, [tmp_path / "questions.jsonl"], dtype="float32").tuned["questions"].examples
        for example, sample, sums in zip(own[:-1], expected["samples"]["mine"], wanted, strict=False):
            assert example["loglikelihoods"] == pytest.approx([total for total, _ in sums], abs=1e-3)
            assert (example["acc"], example["acc_norm"]) == (sample["acc"], sample["acc_norm"])


def test_a_harness_task_keeps_its_own_shots(family, tmp_path):
    pytest.importorskip("lm_eval")
    task = harness_task(tmp_path, "multiple_choice")
    with open(task, "a") as file:
        file.write("\nnum_fewshot: 2\n")
    results = [qlora_kit.eval(family("llama")[0], [task], limit=2, shots=shots).tuned["mine"] for shots in (None, 0, 1)]
    assert [result.prompting for result in results] == [f"raw text, {shots} shots" for shots in (2, 0, 1)]


def test_a_harness_task_by_name_with_the_same_shots_for_all(family, monkeypatch):
    pytest.importorskip("lm_eval")
    from qlora_kit.evaluation import harness

    rows = [
        {"question": q["query"], "choices": {"text": q["choices"], "label": list("ABC")}, "answerKey": "ABC"[q["gold"]]}
        for q in QUESTIONS[:12]
    ]
    splits = datasets.DatasetDict(dict.fromkeys(["train", "validation", "test"], datasets.Dataset.from_list(rows)))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    manager, asked, score = harness.TaskManager(), [], harness.loglikelihoods
    assert set(SETS["qlora"]) <= set(manager.all_tasks)
    monkeypatch.setattr(harness, "TaskManager", lambda **_: manager)
    monkeypatch.setattr(harness, "loglikelihoods", lambda model, pairs: asked.extend(pairs) or score(model, pairs))
    report = qlora_kit.eval(family("llama")[1], "arc_easy", shots=2, limit=5).to_json()
    assert report["results"]["arc_easy"]["n"] == 5 and "acc_norm_stderr" in report["difference"]["arc_easy"]
    (shots,) = {context.rpartition("Question:")[0] for context, _ in asked}
    assert shots.count("Question:") == 2
    assert report["settings"]["step"] is None
    with pytest.raises(UserError, match=r"Nearest: .*arc_easy"):
        qlora_kit.eval(family("llama")[0], "arc_eazy")


def test_a_run_is_shown_beside_its_base(config, tmp_path, capsys):
    config["data"] |= {"system": "red", "columns": {"prompt": "q", "completion": "a"}}
    rows = [{"q": row["prompt"], "a": row["completion"].split()[0]} for row in tiny.pairs(12)]
    config["data"]["train"] = tiny.write_jsonl(tmp_path / "seen.jsonl", rows[:8])
    task = tiny.write_jsonl(tmp_path / "task.jsonl", rows)
    run = qlora_kit.train(config, "train.epochs=40", "train.learning_rate=0.01", f"tasks={task}")
    assert main(["eval", str(run.path), "--tasks", task, "--json", "--dtype", "float32"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["results"]["task"] == pytest.approx(run.evaluation.results["task"])

    examples = tiny.examples_of(qlora_kit.inspect(config, f"data.train={task}"))
    tuned, tokenizer = (
        tiny.stock_tuned(config["model"], run.path / "adapter"),
        AutoTokenizer.from_pretrained(config["model"]),
    )
    assert report["results"]["task"]["loss"] == pytest.approx(tiny.stock_loss(tuned, examples, False), rel=1e-5)
    assert report["base"]["task"]["loss"] == pytest.approx(
        tiny.stock_loss(tiny.stock_model(config["model"]), examples, False), rel=1e-5
    )
    lines = [json.loads(line) for line in (run.path / "eval/2/task.jsonl").read_text().splitlines()]
    for line, example in zip(lines, examples, strict=True):
        prompt = torch.tensor(example.ids[None, : example.targets[0]]).long()
        ids = tuned.generate(input_ids=prompt, max_new_tokens=64)[0, prompt.shape[1] :]
        assert line["answer"] == tokenizer.decode(ids).removesuffix("<|im_end|>")
    gains = [line["acc"] - line["base"]["acc"] for line in lines]
    assert 0.5 < report["results"]["task"]["acc"] < 1
    assert report["difference"]["task"]["acc"] == pytest.approx(np.mean(gains))
    assert report["difference"]["task"]["acc_stderr"] == pytest.approx(np.std(gains, ddof=1) / 12**0.5)
    assert all(word in str(run.evaluation) for word in ("base", "tuned", "difference", "±"))


def test_perplexity_and_compare_against_plain_pytorch(family, tmp_path):
    model, path = (
        family("llama")[0],
        tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in SENTENCES[:9]]),
    )
    tokenizer, dense, four_bit = tiny.make_tokenizer(), tiny.stock_model(model, kind="none"), tiny.stock_model(model)
    rows = [torch.tensor([[*tokenizer(text).input_ids, 2]]) for text in SENTENCES[:9]]
    with torch.no_grad():
        p, q = (torch.cat([m(ids).logits[0, :-1] for ids in rows]).log_softmax(-1) for m in (dense, four_bit))
    wanted, each = torch.cat([ids[0, 1:] for ids in rows]), (p.exp() * (p - q)).sum(-1)
    perplexities = [torch.nn.functional.nll_loss(x, wanted).exp().item() for x in (p, q)]

    result = qlora_kit.compare(model, model, path, quantization="nf4", dtype="float32")
    assert result.kl == pytest.approx(each.mean().item(), rel=1e-4)
    assert result.top_token_agreement == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())
    assert result.perplexity == pytest.approx(perplexities, rel=1e-4)
    assert result.most_different[0]["row"] == 1 + np.argmax(
        [part.mean() for part in each.split([ids.shape[1] - 1 for ids in rows])]
    )
    assert qlora_kit.eval(model, path, dtype="float32").results["text"]["perplexity"] == pytest.approx(
        perplexities[0], rel=1e-4
    )


def test_bad_tasks_are_refused_before_weights_load(family, config, tmp_path, monkeypatch):
    monkeypatch.setattr("qlora_kit.models.load_model", None)
    monkeypatch.setattr("qlora_kit.training.trainer.load_model", None)
    bad = tiny.write_jsonl(tmp_path / "bad.jsonl", [QUESTIONS[0], QUESTIONS[1] | {"gold": 3}])
    with pytest.raises(UserError, match="row 2: `gold`"):
        qlora_kit.eval(family("llama")[0], bad)
    with pytest.raises(UserError, match="No data file"):
        qlora_kit.train(config, "tasks=missing.jsonl")


def test_chat_streams_and_remembers(config, capsys, monkeypatch):
    def talk(*texts):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}

    config["data"] = {"train": [talk("red", "yes", "blue", "the river"), talk("blue", "no")], "system": "a week"}
    run = qlora_kit.train(config, "train.max_steps=80", "train.learning_rate=0.01")
    monkeypatch.setattr("sys.stdin", io.StringIO("red\nblue\n/clear\nblue\n"))
    assert main(["chat", str(run.path)]) == 0
    assert main(["chat", str(run.path / "adapter"), "--prompt", "red"]) == 0
    assert capsys.readouterr().out == "yes\nthe river\nno\nyes\n"
