"""Folders, splits, spreadsheets and rows in memory."""

import json
from datetime import date

import datasets
import openpyxl
import pandas as pd
import pytest

import qlora_kit
from qlora_kit import UserError

import tiny


def rows(answer):
    return [{"prompt": "q", "completion": answer}]


def answers(corpus, tokenizer):
    return [tokenizer.decode(e.ids[e.targets]).removesuffix("<|im_end|>") for e in corpus.examples(range(len(corpus)))]


def both_sides(config, **data):
    config["data"] = data
    setup = qlora_kit.inspect(config).setup
    return [answers(corpus, setup.chat.tokenizer) for corpus in (setup.train, setup.validation)]


def test_a_folder_trains_on_its_training_files_and_names_the_others(config, tmp_path, capsys):
    (folder := tmp_path / "set").mkdir()
    for name in ("train-0", "train-1", "test", "valid", "contest"):
        tiny.write_jsonl(folder / f"{name}.jsonl", rows(name))
    (folder / "notes.docx").touch()
    (folder / "blank.txt").write_text("\n")
    assert both_sides(config, train=str(folder), eval=str(folder)) == [["contest", "train-0", "train-1"], ["valid"]]
    said = capsys.readouterr().err
    assert "notes.docx, test.jsonl, valid.jsonl" in said and "blank.txt" in said
    assert both_sides(config, train=str(folder), eval={"path": str(folder), "split": "test"})[1] == ["test"]


@pytest.mark.parametrize("is_saved", [False, True])
def test_validation_never_takes_the_training_split(config, tmp_path, monkeypatch, is_saved):
    def data_set(*names):
        splits = datasets.DatasetDict({name: datasets.Dataset.from_list(rows(name)) for name in names})
        monkeypatch.setattr(datasets, "get_dataset_split_names", lambda *_, **__: list(splits))
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, split, **__: splits[split])
        splits.save_to_disk(tmp_path / names[-1])
        return dict.fromkeys(("train", "eval"), str(tmp_path / names[-1]) if is_saved else "some/set")

    assert both_sides(config, **data_set("train", "test", "validation")) == [["train"], ["validation"]]
    assert both_sides(config, **data_set("train", "test")) == [["train"], ["test"]]
    with pytest.raises(UserError, match="no validation or test split, only: train"):
        both_sides(config, **data_set("train"))


def test_a_spreadsheet_reads_as_it_is_shown(marked, tmp_path):
    book = openpyxl.Workbook()
    cells = [(7, "000"), (12.5, "0.00"), (0.25, "0%"), (0.1 + 0.2, "General"), (date(2026, 3, 1), "yyyy-mm-dd")]
    book.active.append(["Prices, March"])
    book.active.append(["Question", "Answer"])
    for value, shown in cells:
        book.active.append(["NA", value])
        book.active.cell(book.active.max_row, 2).number_format = shown
    book.create_sheet("Blank")
    book.create_sheet("Read me").append(["Exported on Monday."])
    book.save(tmp_path / "a.xlsx")
    assert marked("a.xlsx") == [f"U:NA¶A:⟦{text}¶⟧" for text in ("007", "12.50", "25%", "0.3", "2026-03-01")]

    for row in (["prompt", "completion"], ["q", "a"]):
        book["Blank"].append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match=r"subset.*Sheet, Blank"):
        marked("a.xlsx")
    assert marked({"path": str(tmp_path / "a.xlsx"), "subset": "Blank"}) == ["U:q¶A:⟦a¶⟧"]


def test_a_data_frame(marked):
    frame = pd.DataFrame({"instruction": ["do", "q"], "input": ["this", float("nan")], "output": [7, 8]})
    assert marked(frame) == ["U:do\n\nthis¶A:⟦7¶⟧", "U:q¶A:⟦8¶⟧"]
    assert marked(frame.set_index("instruction")) == marked(frame)


def test_many_rows_on_one_line_are_no_long_row(marked, monkeypatch):
    monkeypatch.setattr("qlora_kit.data.reading.json_rows.MAX_ROW", 2**21)
    many = [row | {"id": "x" * 3000} for row in tiny.pairs(1000)]
    assert marked("a.json", json.dumps(many)) == marked(tiny.pairs(1000))
    with pytest.raises(UserError, match="over the limit"):
        marked("a.json", json.dumps([{"text": "a" * 2**22}]))
