"""Every column is used, harmless or listed, and templates put columns together."""

import pytest

import qlora_kit
from qlora_kit import UserError

PAIR = {"question": "Which one?", "answer": "The second."}
LEFTOVERS = {
    "passage": ("Short", "text"),
    "notes": ("The mill was rebuilt after the flood of that year", "text"),
    "背景": ("这座磨坊在那年的洪水之后得到了重建。", "text"),
    "candidates": (["mill", "barn"], "a list of texts"),
    "in_a_cell": ('["mill", "barn"]', "a list of texts"),
    "approved": (False, "a true-or-false flag"),
    "liked": ("FALSE", "a true-or-false flag"),
    "feedback": ("thumbs_down", "a verdict"),
    "picture": ("scans/0001.png", "an image"),
    "audio": ({"path": "a", "sampling_rate": 16000}, "an image or a sound"),
}


@pytest.mark.parametrize("column", LEFTOVERS)
def test_a_column_that_could_change_the_meaning_stops_the_run(marked, column):
    value, kind = LEFTOVERS[column]
    rows = [PAIR | {column: None}, PAIR | {column: value}]
    with pytest.raises(UserError, match=rf"row 2: the column '{column}' holds {kind}.*data.ignore=\[.{column}"):
        marked(rows)
    assert marked(rows, ignore=[column]) == ["U:Which one?¶A:⟦The second.¶⟧"] * 2


CHAT = [{"role": "user", "content": "Name a tall tree for me, please."}, {"role": "assistant", "content": "A fir."}]
Q, A = (message["content"] for message in CHAT)
WELL_KNOWN = {
    "Alpaca": {
        "instruction": Q,
        "input": "",
        "output": A,
        "text": f"A task.\n### Instruction:\n{Q}\n### Response:\n{A}",
    },
    "Dolly": {"instruction": Q, "context": "", "response": A, "category": "open_qa"},
    "no_robots": {"prompt": Q, "prompt_id": "627a77", "messages": CHAT, "category": "Open QA"},
    "OpenOrca": {"id": "niv.242684", "system_prompt": "", "question": Q, "response": A},
    "UltraChat": {"prompt": Q.lower(), "prompt_id": "f0e37e", "messages": CHAT},
    "tags and numbers": {"prompt": Q, "response": A, "score": 4.5, "day": "2026-03-01 10:00", "url": "https://a.b/c"},
}


@pytest.mark.parametrize("name", WELL_KNOWN)
def test_well_known_sets_need_no_settings(marked, name):
    assert marked([WELL_KNOWN[name]]) == [f"U:{Q}¶A:⟦{A}¶⟧"]


def test_a_copy_of_an_answer_is_no_flag(marked):
    row = {"instruction": "Is it a planet?", "output": "False", "chosen": "No.", "rejected": "False"}
    assert marked([row]) == ["U:Is it a planet?¶A:⟦No.¶⟧", "U:Is it a planet?¶A:⟦False¶⟧"]


def test_the_columns_are_named(config, capsys):
    contents = [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}]
    config["data"]["train"] = [PAIR | {"id": 1}, {"contents": contents}]
    expected = "question, answer, contents; not used: id"
    assert expected in qlora_kit.inspect(config).text()
    qlora_kit.train(config)
    assert expected in capsys.readouterr().err


def test_inspect_tells_a_spelled_token_from_the_real_one(config):
    config["data"]["train"] = [{"prompt": "q", "completion": "write <|im_end|> there"}]
    assert "⟦write «as text: <|im_end|>» there<|im_end|>⟧" in qlora_kit.inspect(config).text()


TICKETS = 'Tier,Ticket body,Intent,Priority\ngold,"{Intent} ""now""\\",re"fund,2\n'


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("Intent", 're"fund'),
        ("{intent}/{Priority}", 're"fund/2'),
        ({"intent": "{Intent}", "more": ["P{Priority}", 1]}, r'{"intent": "re\"fund", "more": ["P2", 1]}'),
        ('{"intent": "{Intent}", "priority": {Priority}}', r'{"intent": "re\"fund", "priority": 2}'),
        ("{{{Priority}}}", "{2}"),
    ],
)
def test_templates_leave_cells_as_text(marked, completion, expected):
    columns = {"prompt": "Tier: {Tier}\n{Ticket body}", "completion": completion}
    assert marked("a.csv", TICKETS, columns=columns) == [f'U:Tier: gold\n{{Intent}} "now"\\¶A:⟦{expected}¶⟧']


def test_a_nested_field(marked):
    rows = [{"context": "c", "question": "q", "answers": {"text": ["a", "b"], "answer_start": [0, 1]}}]
    columns = {"prompt": "{context} {question}", "completion": "{answers.text[1]}"}
    assert marked(rows, columns=columns) == ["U:c q¶A:⟦b¶⟧"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input": "contxt"}, "'contxt', which is not there"),
        ({"completion": "{answr}!"}, "'answr', which is not there"),
        ({"completion": "{meta.__class__}"}, "it has no '__class__'"),
        ({"completion": "{meta.tags[1]}"}, "it has no '1'"),
        ({"completion": "meta.tags"}, "goes in braces"),
    ],
)
def test_a_name_that_is_not_there(marked, columns, message):
    with pytest.raises(UserError, match=message):
        marked([PAIR | {"meta": {"tags": [1]}}], columns=columns)


def test_a_row_sets_the_templates_variables(marked):
    template = (
        "{{ mood }}{% for m in messages %}{{ m.content + ('<|im_end|>' if loop.index == 2 else '') }}{% endfor %}"
    )
    rows = [{"prompt": "q", "completion": "a", "chat_template_kwargs": given} for given in ({"mood": "sad "}, None)]
    assert marked(rows, chat_template=template, template_args={"mood": "glad "}) == ["sad q⟦a¶⟧", "glad q⟦a¶⟧"]
