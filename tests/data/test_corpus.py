import json
from collections import Counter

import pytest

import qlora_kit
from qlora_kit.cli import main

import tiny


def test_sources_are_mixed_by_weight_and_no_row_is_dropped(config, tmp_path):
    big, small = (tiny.write_jsonl(tmp_path / f"{n}.jsonl", tiny.pairs(n, seed=n)) for n in (30, 4))
    config["data"]["train"] = [{"path": big, "weight": 3}, {"path": small, "weight": 1}]
    inspection = qlora_kit.inspect(config)
    rows = [(example["file"], example["row"]) for example in inspection.examples()]
    assert Counter(file for file, _ in rows) == {big: 30, small: 10}
    assert Counter(file for file, _ in rows[:8]) == {big: 6, small: 2}
    assert (len(set(rows)), inspection.statistics()["duplicates"]) == (34, 0)


def test_held_out_rows_have_no_copy_in_training(config):
    config["data"] = {"train": tiny.pairs(20) * 3, "eval": 0.25}
    job = qlora_kit.inspect(config).setup
    train, held = (
        {e.ids.tobytes() for chunk in corpus.chunks(99) for (e,) in chunk} for corpus in (job.train, job.validation)
    )
    assert (len(train), len(held), len(train & held)) == (15, 5, 0)


def test_each_epoch_has_every_example_once_in_a_new_order(config):
    job = qlora_kit.inspect(config).setup
    first, second = (
        [e.ids.tobytes() for step in steps for (e,) in job.batches(step)] for steps in (range(1, 7), range(7, 13))
    )
    assert first != second
    assert sorted(first) == sorted(second) == sorted(e.ids.tobytes() for e in job.train.examples(range(22)))


def test_many_batches_keep_their_rows_in_order(config, monkeypatch):
    monkeypatch.setattr("qlora_kit.data.preparation.BATCH_ROWS", 3)
    config["data"]["train"] = rows = tiny.pairs(40, seed=11)
    inspection = qlora_kit.inspect(config)
    for number, (row, example) in enumerate(zip(rows, inspection.examples(), strict=True), 1):
        assert example["row"] == number
        assert f"user\n{row['prompt']}<" in inspection.setup.chat.tokenizer.decode(example["input_ids"])


def test_inspect_counts(config):
    rows = [{"text": "a b c d"}, {"text": "a b c d"}, {"text": "z"}]
    config["data"] = {"train": rows, "eval": rows[2:]}
    statistics, length = qlora_kit.inspect(config).statistics(), len(tiny.make_tokenizer()("a b c d").input_ids) + 1
    assert (statistics["duplicates"], statistics["also in eval"], statistics["left out"]) == (1, 1, 0)
    assert (statistics["lengths"]["shortest"], statistics["lengths"]["longest"]) == (2, length)
    assert statistics["shared tokens"] == pytest.approx((length - 1) / (2 * length + 2))
    assert statistics["learned tokens"] == pytest.approx((2 * length - 1) / (2 * length + 2))


def test_inspect_reads_without_colour_and_as_json(config_file, capsys, monkeypatch):
    monkeypatch.setattr("qlora_kit.weights.base.WeightReader", None)  # no weights
    assert main(["inspect", config_file]) == 0
    text = capsys.readouterr().out
    assert f"⟦{tiny.pairs(22)[0]['completion']}<|im_end|>⟧" in text and "\033" not in text
    assert "\033[32m" in qlora_kit.inspect(config_file).text(colour=True)
    assert main(["inspect", config_file, "--json", "data.system=S"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["row"] for line in lines] == list(range(1, 23))
    assert all(len(line["learned"]) == len(line["input_ids"]) and set(line["learned"]) == {0, 1} for line in lines)
