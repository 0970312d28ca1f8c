"""Every chat template that the trl package ships, token for token against `apply_chat_template`."""

import re
from collections import Counter
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from qlora_kit import UserError
from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.marking import mark_conversations
from qlora_kit.data.rows.columns import Columns
from qlora_kit.data.rows.shapes import RowReader
from qlora_kit.data.turns import Turns
from qlora_kit.evaluation.measures.calls import by_calls
from qlora_kit.evaluation.measures.texts import without_reasoning
from qlora_kit.evaluation.questions import questions_in
from qlora_kit.hub import Repo

import tiny
from driving import learned_runs

TRL = find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "SECRET tool", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ONE = [say("user", "SECRET one"), say("assistant", "First answer.")]
TWO = [say("user", "SECRET two"), say("assistant", "Second\n\nanswer, 42")]
RESULT = say("tool", "SECRET result", tool_call_id="abcdefghi", name="forecast")
OTHER_CALL = {"id": "jklmnopqr", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Bergen"}}}
RESULTS = [RESULT, say("tool", "SECRET more", tool_call_id="jklmnopqr", name="forecast")]


def with_tools(*messages):
    return {"messages": [ONE[0], *messages, ONE[1], *TWO], "tools": TOOLS}


CONVERSATIONS = {
    "single turn": {"messages": ONE},
    "multi-turn": {"messages": ONE + TWO + ONE},
    "system prompt": {"messages": [say("system", "SECRET rule"), *ONE, *TWO]},
    "two system prompts": {"messages": [say("system", "SECRET rule"), say("developer", "SECRET second"), *ONE]},
    "later system prompt": {"messages": [*ONE, say("system", "SECRET later"), *TWO]},
    "two questions": {"messages": [TWO[0], *ONE]},
    "tools": with_tools(say("assistant", "", tool_calls=[CALL]), RESULT),
    "parallel calls": with_tools(say("assistant", "", tool_calls=[CALL, OTHER_CALL]), *RESULTS),
    "text with a call": with_tools(say("assistant", "One moment.", tool_calls=[CALL]), RESULT),
    "reasoning with a call": with_tools(say("assistant", "", tool_calls=[CALL], reasoning_content="Ask."), RESULT),
    "reasoning": {"messages": [ONE[0], ONE[1] | {"reasoning_content": "Let me see."}, *TWO]},
}


@cache
def chat_format(path):
    """The models' own tokenizers aren't at hand, so the tags that a template spells become special tokens."""
    text, tokenizer = path.read_text(), tiny.make_tokenizer(path.read_text(), eos="</s>")
    tags = re.findall(
        r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant)>", text
    )
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(tags))})
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return ChatFormat(Repo(folder))


def check(chat, row):
    """Returns how the conversation was handled."""
    conversation, tokenizer = RowReader(Columns()).read(row), chat.tokenizer
    turns = Turns(chat.template, conversation)
    (sequences,) = mark_conversations(chat, [turns.all()], learn_all=False)
    runs = [
        run for ids, learned in sequences for run in learned_runs(tokenizer, {"input_ids": ids, "learned": learned})
    ]
    script = turns.script
    template = chat.template.repairs.jinja * script.is_repaired + tokenizer.chat_template
    places = [index for index, message in enumerate(script.messages) if message["role"] == "assistant"]
    for (context, text), index in zip(runs, places, strict=True):
        before = script.messages[:index]
        expected = tokenizer.apply_chat_template(before, row.get("tools"), None, template, add_generation_prompt=True)
        assert context == expected["input_ids"]
        assert "SECRET" not in text
        assert text.endswith(tuple(tokenizer.convert_ids_to_tokens(chat.stop_ids)))

    learned, prompts = "".join(text for _, text in runs), "".join(tokenizer.decode(context) for context, _ in runs)
    for message in row["messages"]:
        cities = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", ())]
        for text in (message["content"], message.get("reasoning_content", ""), *cities):
            assert text in (learned if message["role"] == "assistant" else prompts)
    assert "tools" not in row or "SECRET tool" in prompts
    return "rewritten" if script.is_repaired or script.messages != conversation.messages else "as it is"


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
def test_all_templates(subtests):
    counts = {kind: Counter() for kind in CONVERSATIONS}
    for path in TEMPLATES:
        chat = chat_format(path)
        for kind, row in CONVERSATIONS.items():
            with subtests.test(f"{path.stem}, {kind}"):
                try:
                    counts[kind][check(chat, row)] += 1
                except UserError as refusal:
                    assert "reasoning" in kind and "has thinking off" in str(refusal)
                    counts[kind]["refused"] += 1
    print(*(f"{kind}: {dict(count)}" for kind, count in counts.items()), sep="\n")
    assert all(count["refused"] < 0.2 * count.total() for count in counts.values())


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
@pytest.mark.parametrize("thought", ["", "That is it."])
def test_gpt_oss_answers_on_its_final_channel_after_a_call_that_had_reasoning(thought):
    chat = chat_format(TEMPLATES[0].with_name("gptoss.jinja"))
    call = say("assistant", "", tool_calls=[CALL], thinking="Ask.")
    row = {"messages": [ONE[0], call, RESULT, say("assistant", "Rain.", thinking=thought)], "tools": TOOLS}
    last = Turns(chat.template, RowReader(Columns()).read(row)).all()[-1]
    analysis = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant" if thought else ""
    assert last.answer == f"{analysis}<|channel|>final<|message|>Rain.<|return|>"


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
def test_calls_are_read_back_in_each_templates_notation(subtests):
    def question(chat, *every):
        calls = [{"name": "forecast", "arguments": arguments} for arguments in every]
        row = {"messages": [ONE[0], say("assistant", "", tool_calls=calls)], "tools": TOOLS}
        return questions_in(RowReader(Columns()).read(row), chat, "file", 1, row)[0]

    arguments = {"city": "Oslo, {east}", "days": 2, "units": {"wind": ["knots"]}}
    answers = [dict(reversed(arguments.items())), arguments | {"days": 3}, arguments | {"units": {"wind": []}}]
    for path in TEMPLATES:
        with subtests.test(path.stem):
            chat = chat_format(path)
            wanted = question(chat, arguments)
            reference, *texts = (without_reasoning(question(chat, each).reference) for each in (arguments, *answers))
            scores = [by_calls(text, reference, wanted.calls) for text in texts]
            assert scores == [{"acc": acc, "name_acc": True} for acc in (True, False, False)], reference
            assert by_calls(reference, "No call.", []) == {"no_call_acc": False}
