"""Which answers a preference objective compares."""

import pytest

import qlora_kit
from qlora_kit import UserError

import tiny


def say(role, content):
    return {"role": role, "content": content}


Q, GOOD, BAD = say("user", "is it red"), say("assistant", "yes"), say("assistant", "no")
EARLIER = [say("user", "hi"), say("assistant", "hello")]
PAIRS = [
    {"prompt": "is it red", "chosen": "yes", "rejected": "no"},
    {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
    {"prompt": "is it red", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]},
    {"chosen": "is it red yes", "rejected": "is it red no"},
    {"chosen": "\n\nHuman: is it red\n\nAssistant: yes", "rejected": "\n\nHuman: is it red\n\nAssistant: no"},
    {"instruction": "is it red", "input": "", "output": "yes", "chosen": "yes", "rejected": "no"},
    {
        "conversations": [{"from": "human", "value": "is it red"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
    {"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    {"messages": [Q, GOOD], "rejected_response": "no"},
]


def sides(config):
    return [example.get("preferred") for example in qlora_kit.inspect(config).examples()]


@pytest.mark.parametrize("row", PAIRS)
def test_shapes_of_a_pair(marked, config, row):
    assert marked([row]) == ["U:is it red¶A:⟦yes¶⟧", "U:is it red¶A:⟦no¶⟧"]
    assert sides(config) == [True, False]
    config["train"]["objective"] = "sft"
    assert marked([row]) == ["U:is it red¶A:⟦yes¶⟧"]


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": [*EARLIER, Q, GOOD], "rejected_response": "no"}],
        [{"instruction": "is it red", "history": [["hi", "hello"]], "chosen": "yes", "rejected": "no"}],
        [{"messages": [*EARLIER, Q, answer], "kto_tag": answer is GOOD} for answer in (GOOD, BAD)],
    ],
)
def test_only_the_last_answer_is_judged(marked, config, rows):
    assert marked(rows, system="s") == [f"S:s¶U:hi¶A:hello¶U:is it red¶A:⟦{answer}¶⟧" for answer in ("yes", "no")]
    assert sides(config) == [True, False]


def test_answers_start_with_a_whole_word(marked):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert marked([row]) == ["U:The sky is¶A:⟦blue.¶⟧", "U:The sky is¶A:⟦black.¶⟧"]


def test_the_objective_follows_the_data(config):
    def statistics(rows, *overrides):
        return qlora_kit.inspect(config | {"data": {"train": rows}}, *overrides).statistics()

    pairs, labelled = tiny.preferences(30), tiny.preferences(30, labelled=True)
    found = statistics([*pairs, pairs[0] | {"rejected": pairs[0]["chosen"]}, pairs[1] | {"rejected": ""}])
    assert [found[key] for key in ("objective", "examples", "equal answers", "no rejected answer")] == ["dpo", 30, 1, 1]
    assert statistics(labelled)["objective"] == "kto"
    assert statistics([row | {"label": True} for row in labelled])["objective"] == "sft"
    assert statistics(labelled, "train.objective=sft")["examples"] == sum(row["label"] for row in labelled)


def test_swapping_the_sides_changes_the_data(config):
    rows = tiny.preferences(3)
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    one, other = (qlora_kit.inspect(config | {"data": {"train": r}}).setup.train for r in (rows, swapped))
    assert one.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (tiny.pairs(5), ["train.objective=dpo"], "5 of 5 rows have no rejected answer"),
        (tiny.pairs(5) + tiny.preferences(5), [], "5 of 10 rows have no rejected answer"),
        (tiny.pairs(5), ["train.objective=kto"], "labelled as a good answer"),
        ([{"prompt": "q", "completion": "a", "label": False}], [], "labelled as a bad answer"),
        (tiny.preferences(5, labelled=True), ["train.batch_size=1"], "above 1"),
        (tiny.preferences(5), ["data.learn=all"], "data.learn=all is for"),
        ([{"prompt": "q", "chosen": "a", "rejected": "a"}], [], "every pair are the same"),
        ([{"chosen": "yes", "rejected": "yet"}], [], "no prompt"),
        ([{"prompt": [Q], "chosen": [GOOD], "rejected": [EARLIER[0], BAD]}], [], "row 1: .* the same prompt"),
    ],
)
def test_refusals(config, rows, settings, message):
    with pytest.raises(UserError, match=message):
        qlora_kit.inspect(config | {"data": {"train": rows}}, *settings)
