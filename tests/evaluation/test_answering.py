"""Written answers as `eval`, validation and `chat` use them."""

import io
import json
import os
import pty
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from matplotlib.figure import Figure

import qlora_kit
from qlora_kit import UserError
from qlora_kit.backend import backend_of
from qlora_kit.cli import main
from qlora_kit.training.tracking import Tracker

import tiny
from driving import adapter_bytes, interrupted

TOOLS = [{"type": "function", "function": {"name": "ferry", "parameters": {"type": "object", "properties": {}}}}]


def with_calls(first, second):
    def call(value):
        return {"role": "assistant", "tool_calls": [{"name": "ferry", "arguments": {"to": value, "a": 1}}]}

    turns = [("user", "red"), call(first), ("tool", "no"), call(second), ("tool", "yes"), ("assistant", "a week")]
    messages = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in turns]
    return {"id": f"{first}-{second}", "messages": messages, "tools": TOOLS}


def test_every_call_is_judged_and_chat_makes_them(config, tmp_path, capsys, monkeypatch):
    config["data"]["train"], config["lora"] = [with_calls("river", "bridge")] * 2, {"r": 16}
    run = qlora_kit.train(config, "train.max_steps=120", "train.learning_rate=0.005")
    rows = [with_calls("river", "bridge"), with_calls("river", "market"), with_calls("market", "market")]
    result = qlora_kit.eval(run, [tiny.write_jsonl(tmp_path / "calls.jsonl", rows)], with_base=False)
    examples = result.tuned["calls"].examples
    assert [example["acc"] for example in examples] == [True, True, True, False, False, False]
    assert (examples[3]["id"], examples[3]["prompt"]) == ("river-market", "no")
    assert "market" in examples[3]["expected"] and "bridge" in examples[3]["answer"]
    assert "judged by their tool calls" in str(result) and "row 2, acc 0" in str(result)

    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("red\nno\nyes\n"))
    assert qlora_kit.chat(run) == "a week"
    assert capsys.readouterr().err.count("Type the result of ferry.") == 2


def test_json_with_other_spacing_is_right_and_a_cut_answer_is_marked(config, tmp_path):
    config["data"]["train"] = [{"prompt": "red", "completion": '{"a":1,"b":2}'}] * 2
    run = qlora_kit.train(config, "train.max_steps=80", "train.learning_rate=0.01")
    task = tiny.write_jsonl(tmp_path / "task.jsonl", [{"prompt": "red", "completion": '{"b": 2, "a": 1}'}])
    model = qlora_kit.load(run)
    options = [{}, {"metric": "exact"}, {"max_new_tokens": 4}]
    fitting, exact, cut = (qlora_kit.eval(model, [task], with_base=False, **each) for each in options)
    assert [result.results["task"]["acc"] for result in (fitting, exact, cut)] == [1, 0, 0]
    assert fitting.to_json()["settings"]["metric"] == {"task": "json"}
    assert cut.tuned["task"].examples[0]["is_cut"] and "1 of 1 were cut" in str(cut)


def test_several_models_are_paired_with_the_first(config, tmp_path, capsys):
    config["data"]["system"] = "a week"
    run = qlora_kit.train(config, "train.save_every=3")
    models, task = [config["model"], str(run.path / "checkpoints/step-3"), str(run.path)], config["data"]["train"]
    words = ["eval", *models, "--tasks", task, "--quantization", "nf4", "--max-new-tokens", "2"]
    assert main([*words, "--json"]) == 0
    report, alone = json.loads(capsys.readouterr().out), qlora_kit.eval(run, task, max_new_tokens=2).to_json()
    assert report["difference"][models[2]]["train"] == pytest.approx(alone["difference"]["train"], rel=1e-4)
    assert main(words) == 0
    assert [line.split()[3] for line in capsys.readouterr().out.splitlines() if " loss " in line] == models


def test_a_task_drives_early_stopping(config, tmp_path):
    (tmp_path / "mine.py").write_text("def red(answer, reference): return answer.count('red')")
    task = tiny.write_jsonl(tmp_path / "task.jsonl", tiny.pairs(3))
    config["data"]["train"] = [row | {"completion": "red red"} for row in tiny.pairs(8)]
    config |= {"tasks": [task], "metric": f"{tmp_path}/mine.py:red"}
    config["train"] |= {
        "max_steps": 200,
        "eval_every": 10,
        "patience": 3,
        "best_by": "task/red",
        "schedule": "constant",
    }
    run = qlora_kit.train(config)
    scores = [line["eval/task/red"] for line in run.metrics if "eval/task/red" in line]
    assert len(scores) == np.argmax(scores) + 1 + 3 and max(scores) > run.metrics[0]["eval/task/red_before"]
    assert run.evaluation.results["task"]["red"] == max(scores)
    assert run.evaluation.to_json()["base"]["task"]["red"] == run.metrics[0]["eval/task/red_before"]

    config["output_dir"] = str(tmp_path / "again")
    interrupted(config, 15)
    assert adapter_bytes(qlora_kit.train(config).path) == adapter_bytes(run.path)
    with pytest.raises(UserError, match="the tasks give: task/red, task/loss"):
        qlora_kit.train(config, "train.best_by=task/acc", restart=True)


def test_a_paste_is_one_message():
    script = "from qlora_kit.evaluation.chatting import _typed_messages as m; t = m(); exit(repr([next(t), next(t)]))"
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", script]
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}
    ) as process:
        for text in ("one\n\ntwo\n", "three\n"):
            shown = b""
            while b"> " not in shown:
                shown += os.read(ours, 1000)
            os.write(ours, text.encode())
        assert process.communicate(timeout=60)[1].splitlines()[-1] == rb"['one\n\ntwo', 'three']"


@pytest.mark.parametrize(("last", "scale"), [(1.0, "linear"), (0.02, "log")])
def test_a_loss_that_falls_far_is_plotted_on_a_log_scale(tmp_path, config, last, scale):
    tracker = Tracker(tmp_path, qlora_kit.load_config(config), "id", 0, 2, backend_of("cpu"))
    for step, loss in enumerate([2.0, last], 1):
        tracker.log({"step": step, "loss": loss, "tokens": 1})
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as saved:
        tracker.plot()
    assert saved.call_args.args[0].axes[0].get_yscale() == scale
