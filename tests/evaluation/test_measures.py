"""Each measure, on answers that it must accept and on answers that it must reject."""

from unittest import mock

import pytest

from qlora_kit import UserError
from qlora_kit.evaluation.measures import calls, judge_for, texts
from qlora_kit.evaluation.measures.labels import Classes

TICKET = '{"team": "billing", "tags": ["a", "b"], "urgent": true, "count": 1}'


@pytest.mark.parametrize(
    ("answer", "is_equal", "is_valid", "f1"),
    [
        ('{"count":1.0,"urgent":true,\n"tags":["a","b"],"team":"billing"}', True, True, 1),
        (f"```json\n{TICKET}\n```", True, True, 1),
        (TICKET.replace('"a", "b"', '"b", "a"'), False, True, 1),
        (TICKET.replace("true", "1"), False, True, 0.8),
        (TICKET.replace(": 1}", ": true}"), False, True, 0.8),
        (TICKET.replace(": 1}", ': "1"}'), False, True, 0.8),
        (TICKET.replace("billing", "Billing"), False, True, 0.8),
        (TICKET.replace("}", ', "more": {}}'), False, True, 10 / 11),
        ('{"team": "billing"}', False, True, 1 / 3),
        ("[]", False, True, 0),
        (TICKET[:-1], False, False, 0),
        (f"Here it is: {TICKET}", False, False, 0),
        (TICKET.replace(": 1}", ": NaN}"), False, False, 0),
        ("[" * 100_000, False, False, 0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_json(answer, is_equal, is_valid, f1):
    assert texts.as_json(answer, TICKET) == {"acc": is_equal, "valid": is_valid, "field_f1": pytest.approx(f1)}


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "3 * 400 = 1200\n#### 1,200",
            ["1200", "She has $1,200.00.", "#### 1200\nThat took 2 steps.", "The answer is 1200, from 3 boxes"],
            ["120", "-1200", "1200 less 5", "1,20", "1200.5", "none", "1200\n#### 12", ""],
        ),
        ("\\boxed{\\frac{3}{4}}", ["0.75", "3/4", ".75"], ["4", "3", "0.7"]),
        ("-5", ["It is -5.", "\u22125", "-$5"], ["5", "10-5"]),
    ],
)
def test_the_final_number(reference, right, wrong):
    assert [text for text in right + wrong if texts.by_number(text, reference)["acc"]] == right


def call(name="book", arguments='{"city": "Oslo", "days": 2}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("answer", "acc", "name_acc"),
    [
        ("One moment. " + call("pay", "{}") + call(arguments='{"days":2,"city":"Oslo"}'), True, True),
        (call(arguments='{"city": "Bergen", "days": 2}') + call("pay", "{}"), False, True),
        (call(arguments='{"city": "Oslo"}') + call("pay", "{}"), False, True),
        (call(arguments='{"city": "Oslo", "days": "2"}') + call("pay", "{}"), False, True),
        (call("cancel") + call("pay", "{}"), False, False),
        (call(), False, False),
        (call() * 2 + call("pay", "{}"), False, False),
        ("I will book and pay.", False, False),
    ],
)
def test_tool_calls(answer, acc, name_acc):
    known = [("book", {"city": "Oslo", "days": 2}), ("pay", {})]
    assert calls.by_calls(answer, call() + call("pay", "{}"), known) == {"acc": acc, "name_acc": name_acc}
    assert calls.by_calls(answer, "Hello.", []) == {"no_call_acc": "<tool_call>" not in answer}


def test_an_unknown_notation_must_match_as_text():
    known = [("book", {"city": "Oslo"})]
    assert [calls.by_calls(text, "book!Oslo", known) for text in ("book!Oslo", "book!Bergen")] == [
        {"acc": True},
        {"acc": False},
    ]


def test_classes_equal_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    references, answers = list("aaaabbbcc"), list("aabxbbaaa")
    classes = Classes.of(answers, references)
    expected = metrics.precision_recall_fscore_support(
        references, answers, labels=list("abc"), average=None, zero_division=0
    )
    for name, values in zip(("precision", "recall", "f1", "n"), expected, strict=True):
        assert [figures[name] for figures in classes.figures.values()] == pytest.approx(values)
    assert classes.macro_f1 == pytest.approx(expected[2].mean())
    assert classes.confusions[0] == ("c", "a", 2)


def questions(*references):
    return [mock.Mock(reference=text, calls=[], is_last=True, file="f", number=1, row={"n": 3}) for text in references]


@pytest.mark.parametrize(
    ("references", "description"),
    [
        (["<think>Hm.</think>\n" + TICKET, "[1]"], "their JSON"),
        (["So 4.\n#### 4", "12", "The answer is $3.50."], "their final number"),
        (["yes", "no"] * 2, "exact match of labels"),
        (["1", "2"] * 2, "exact match of labels"),
        (["007", "012"], "exact match"),
        (["2x LATTE", "Room 12", "The answer is in box 3 or 4"], "exact match"),
    ],
)
def test_the_measure_fits_the_references(references, description):
    assert judge_for(questions(*references), None).description == description


@pytest.mark.parametrize("metric", ["json", "number", "tool"])
def test_a_measure_that_does_not_fit_is_refused(metric):
    with pytest.raises(UserError, match=f"the metric is {metric}, but"):
        judge_for(questions("plain words"), metric)


def test_the_users_own_function(tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "def starts(answer, reference, row): return answer[: row['n']] == reference[: row['n']]\n"
        "def broken(answer, reference): return 1 / 0\n"
        "def wordy(answer, reference): return 'good'\n"
    )
    (question,) = asked = questions("river")
    score = judge_for(asked, f"{path}:starts").score
    assert [score(answer, "river", question) for answer in ("rival", "ring")] == [{"starts": 1}, {"starts": 0}]
    for name, complaint in {
        "broken": "row 1.*ZeroDivisionError",
        "wordy": "finite number",
        "absent": "no function",
    }.items():
        with pytest.raises(UserError, match=complaint):
            judge_for(asked, f"{path}:{name}")


@pytest.mark.parametrize("value", ["{1, 2}", "([1], 2)", "[" * 5000, ""], ids=lambda value: value[:8])
def test_any_text_in_a_tagged_argument_is_only_wrong(value):
    answer, reference = (f"<function=f><parameter=a>{text}</parameter></function>" for text in (value, "1"))
    assert calls.by_calls(answer, reference, [("f", {"a": 1})]) == {"acc": False, "name_acc": True}
