import csv
import json
from unittest import mock

import pandas as pd
import pytest
from transformers import AutoTokenizer

import qlora_kit
from qlora_kit import UserError
from qlora_kit.cli import main
from qlora_kit.engine.engine import Engine
from qlora_kit.evaluation import predicting
from qlora_kit.evaluation.prediction_file import PredictionFile

import tiny

PROMPTS = tiny.sentences(9, seed=5)
TOOLS = [{"type": "function", "function": {"name": "ferry", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture
def model(family):
    return qlora_kit.load(family("llama")[1], quantization="nf4", dtype="float32")


def prompts_for(model, data, **options):
    with mock.patch.object(Engine, "generate") as generate:
        qlora_kit.predict(model, data, **options)
    return [answer.prompt for answer in generate.call_args.args[0]]


def test_predictions_equal_stocks_in_the_rows_order(family, model, tmp_path, monkeypatch):
    monkeypatch.setattr(predicting, "WINDOW", 4)
    stock, tokenizer = tiny.stock_tuned(*family("llama")), AutoTokenizer.from_pretrained(family("llama")[0])
    expected = []
    for text in PROMPTS:
        given = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = stock.generate(**given, max_new_tokens=6)[0, given["input_ids"].shape[1] :].tolist()
        answer = tokenizer.decode(ids).removesuffix("<|im_end|>")
        expected.append({"prompt": text, "prediction": answer, "prediction_cut": ids[-1] != 2})
    assert qlora_kit.predict(model, PROMPTS, max_new_tokens=6) == expected

    frame = pd.DataFrame({"question": PROMPTS, "price": 1.5}, index=range(9, 0, -1))
    answered = qlora_kit.predict(model, frame, max_new_tokens=6)
    assert answered.prediction.tolist() == [row["prediction"] for row in expected]
    assert answered[["question", "price"]].equals(frame)

    data, out = tiny.write_jsonl(tmp_path / "new.jsonl", [{"prompt": text} for text in PROMPTS]), tmp_path / "out.jsonl"
    words = ["--out", str(out), "--max-new-tokens", "6", "--quantization", "nf4", "--dtype", "float32"]
    assert main(["predict", family("llama")[1], "--data", data, *words]) == 0
    assert list(map(json.loads, out.read_bytes().splitlines())) == expected


def test_every_shape_gives_the_same_prompt_with_or_without_its_answer(model):
    asked, answered = {"role": "user", "content": "red"}, {"role": "assistant", "content": "SECRET"}
    rows = [
        "red",
        {"text": "red", "label": "SECRET"},
        {"instruction": "red", "input": "", "output": "SECRET is a long answer, in prose."},
        {"prompt": "red", "chosen": "SECRET", "rejected": "SECRET too"},
        {"prompt": "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"},
        {"messages": [asked]},
        {"messages": [asked, answered]},
        {"conversations": [{"from": "human", "value": "red"}]},
        {"contents": [{"role": "user", "parts": [{"text": "red"}]}]},
        {"chosen": [asked, answered], "rejected": [asked, answered]},
        [asked],
    ]
    expected = model.chat.tokenizer.apply_chat_template([asked], add_generation_prompt=True)["input_ids"]
    assert prompts_for(model, rows) == [expected] * len(rows)


def test_the_columns_system_prompt_and_tools_of_the_run_apply(config):
    rows = [{"Tier": "blue", "Body": text, "Team": "red", "tools": TOOLS} for text in PROMPTS]
    columns = {"prompt": "{Tier}: {Body}", "completion": "Team"}
    config["data"] = {"train": rows, "columns": columns, "system": "a week"}
    run, trained = qlora_kit.train(config), tiny.examples_of(qlora_kit.inspect(config))
    new = [{"Tier": "blue", "Body": text, "notes": "These are only for people to read."} for text in PROMPTS]
    assert prompts_for(run, new) == [example.ids[: example.targets[0]].tolist() for example in trained]
    with pytest.raises(UserError, match="'Tier', which is not there"):
        qlora_kit.predict(run, [{"Body": "red", "text": "red"}])


def test_a_run_on_plain_text_continues_it(config):
    config["data"]["train"] = [{"text": text} for text in PROMPTS]
    assert prompts_for(qlora_kit.train(config), ["the river"]) == [tiny.make_tokenizer()("the river").input_ids]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_it_resumes_after_a_kill_and_overwrites_nothing(model, tmp_path, monkeypatch, name):
    options, out, add = {"max_new_tokens": 5, "temperature": 1}, tmp_path / name, PredictionFile.add
    expected = qlora_kit.predict(model, PROMPTS, tmp_path / f"whole-{name}", **options).path.read_bytes()

    def add_until_killed(file, row):
        if file.rows == 4:
            file.file.write(b'{"half a ro')
            raise KeyboardInterrupt
        add(file, row)

    with mock.patch.object(PredictionFile, "add", add_until_killed), pytest.raises(KeyboardInterrupt):
        qlora_kit.predict(model, PROMPTS, out, **options)
    with mock.patch.object(Engine, "generate", autospec=True, side_effect=Engine.generate) as generate:
        for _ in range(2):
            assert qlora_kit.predict(model, PROMPTS, out, **options).path.read_bytes() == expected
    assert [len(call.args[1]) for call in generate.call_args_list] == [5]

    with pytest.raises(UserError, match="another job"):
        qlora_kit.predict(model, PROMPTS, out, **options, system="blue")
    out.write_bytes(expected.replace(b"prompt", b"PROMPT"))
    with pytest.raises(UserError, match="has been changed"):
        qlora_kit.predict(model, PROMPTS, out, **options)
    (mine := tmp_path / f"mine-{name}").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        qlora_kit.predict(model, PROMPTS, mine)
    assert mine.read_text() == "mine"


def test_a_csv_has_every_column_and_no_formula(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model.chat.tokenizer, "decode", lambda ids: "=HYPERLINK(1)")
    rows = [{"prompt": "@red", "price": -2.5}, {"prompt": "é,\n", "=note": "-2+3", "tags": ["a"]}]
    with qlora_kit.predict(model, rows, tmp_path / "out.csv", max_new_tokens=1).path.open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [
            ["prompt", "price", "'=note", "tags", "prediction", "prediction_cut"],
            ["'@red", "-2.5", "", "", "'=HYPERLINK(1)", "true"],
            ["é,\n", "", "'-2+3", '["a"]', "'=HYPERLINK(1)", "true"],
        ]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"prompt": ""}, "row 2: the prompt is empty"),
        ({"prompt": "red " * 3000}, "row 2: its prompt has"),
        ({"prompt": "red", "prediction": "mine"}, "already have a column 'prediction'"),
        ({"colour": "red"}, "row 2: the columns match no known shape"),
    ],
)
def test_a_bad_row_is_refused_before_weights_load(family, tmp_path, monkeypatch, row, complaint):
    monkeypatch.setattr("qlora_kit.models.load_model", None)
    with pytest.raises(UserError, match=complaint):
        qlora_kit.predict(family("llama")[0], ["red", row], tmp_path / "out.jsonl")
    assert not list(tmp_path.iterdir())


def test_a_second_writer_is_refused(model, tmp_path):
    with PredictionFile(tmp_path / "out.csv", [], {}), pytest.raises(UserError, match="Another process"):
        qlora_kit.predict(model, PROMPTS, tmp_path / "out.csv")


@pytest.mark.parametrize("has_own_columns", [False, True])
def test_a_run_continued_with_preferences_reads_the_first_runs_files(config, tmp_path, has_own_columns):
    rows = [{"Topic": "card", "Message": text, "Intent": "lost"} for text in tiny.sentences(4)]
    sheet, columns = (
        tiny.write_jsonl(tmp_path / "sheet.jsonl", rows),
        {"prompt": "{Topic}: {Message}", "completion": "Intent"},
    )
    config["data"] = {"train": sheet, "columns": columns}
    first = qlora_kit.train(config)
    config["data"] = {"train": tiny.preferences(4)}
    if has_own_columns:
        config["data"] = {
            "train": [row | {"Guess": "late"} for row in rows],
            "columns": columns | {"rejected": "Guess"},
        }
    second = qlora_kit.train(config, f"lora.init_from={first.path}", f"output_dir={tmp_path}/second")
    examples = qlora_kit.eval(second, sheet, with_base=False, max_new_tokens=2).tuned["sheet"].examples
    assert [example["prompt"] for example in examples] == [f"card: {row['Message']}" for row in rows]
