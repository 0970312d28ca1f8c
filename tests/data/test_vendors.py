"""One conversation, as each vendor and trainer writes it, gives the same text."""

import json

import pytest

from qlora_kit import UserError

SCHEMA = {"type": "object", "properties": {"isbn": {"type": "string"}}}
FUNCTION = {"name": "stock", "description": "Copies left."}
ARGUMENTS = {"isbn": "978-3"}
RULE, QUESTION, THOUGHT, RESULT, ANSWER = "Be brief.", "Any left?", "Look it up.", '{"copies": 4}', "Four."
EXPECTED = (
    f"S:{RULE}\n\n<tools>\n{json.dumps(FUNCTION | {'parameters': SCHEMA})}\n</tools>¶U:{QUESTION}¶"
    f'A:⟦<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n{{"name": "stock", "arguments": {{"isbn": "978-3"}}}}\n'
    "</tool_call>¶⟧"
)
TOOLS = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
CALL = {"name": "stock", "arguments": json.dumps(ARGUMENTS)}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def text(value, kind="text"):
    return {"type": kind, "text": value}


ROWS = {
    "OpenAI": {
        "tools": TOOLS,
        "parallel_tool_calls": False,
        "messages": [
            say("developer", RULE),
            say("user", QUESTION, id="m1", timestamp=17),
            say("assistant", None, reasoning_content=THOUGHT, tool_calls=[{"id": "c", "function": CALL}], refusal=None),
            say("tool", RESULT, tool_call_id="c"),
            say("assistant", ANSWER, annotations=[]),
        ],
    },
    "OpenAI Responses": {
        "instructions": RULE,
        "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA}],
        "input": [say("user", [text(QUESTION, "input_text")])],
        "output": [
            {"type": "reasoning", "id": "r", "summary": [text(THOUGHT, "summary_text")]},
            {"type": "function_call", "call_id": "c", "id": "fc", "status": "completed", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": RESULT},
            {"type": "message", **say("assistant", [text(ANSWER, "output_text") | {"annotations": []}])},
        ],
    },
    "Anthropic": {
        "system": [text(RULE) | {"cache_control": {"type": "ephemeral"}}],
        "tools": [FUNCTION | {"input_schema": SCHEMA}],
        "messages": [
            say("user", QUESTION),
            say(
                "assistant",
                [
                    {"type": "thinking", "thinking": THOUGHT, "signature": "abc"},
                    {"type": "tool_use", "id": "c", "name": "stock", "input": ARGUMENTS},
                ],
            ),
            say("user", [{"type": "tool_result", "tool_use_id": "c", "content": [text(RESULT)]}]),
            say("assistant", [text(ANSWER)]),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": RULE}],
        "toolConfig": {"tools": [{"toolSpec": FUNCTION | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            say("user", [{"text": QUESTION}]),
            say(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
                    {"toolUse": {"toolUseId": "c", "name": "stock", "input": ARGUMENTS}},
                ],
            ),
            say("user", [{"toolResult": {"toolUseId": "c", "content": [{"json": {"copies": 4}}]}}]),
            say("assistant", [{"text": ANSWER}]),
        ],
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": RULE}]},
        "tools": [{"functionDeclarations": [FUNCTION | {"parameters": SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": QUESTION}]},
            {
                "role": "model",
                "parts": [{"text": THOUGHT, "thought": True}, {"functionCall": {"name": "stock", "args": ARGUMENTS}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "stock", "response": {"copies": 4}}}]},
            {"role": "model", "parts": [{"text": ANSWER}]},
        ],
    },
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            say("system", RULE),
            say("user", QUESTION),
            say("assistant", "", reasoning_content=THOUGHT, loss=True),
            say("tool_call", json.dumps(CALL)),
            say("tool_response", RESULT),
            say("assistant", ANSWER),
        ],
    },
    "LLaMA-Factory": {
        "messages": [
            say("system", [{"type": "text", "value": RULE}], tools=json.dumps(TOOLS), loss_weight=0.0),
            say("user", [{"type": "text", "value": QUESTION}], loss_weight=0.0),
            say(
                "assistant",
                [{"type": "reasoning", "value": THOUGHT}, {"type": "tool_call", "value": json.dumps(CALL)}],
                loss_weight=1.0,
            ),
            say("tool", [{"type": "text", "value": RESULT}], loss_weight=0.0),
            say("assistant", [{"type": "text", "value": ANSWER}], loss_weight=1.0),
        ],
    },
}


@pytest.mark.parametrize("vendor", ROWS)
def test_tools_and_reasoning(marked, vendor):
    first, second = marked("a.jsonl", json.dumps(ROWS[vendor]))
    assert first == EXPECTED
    assert second.endswith(f"</tool_call>¶T:{RESULT}¶A:⟦{ANSWER}¶⟧")


PAIR = [say("user", "q"), say("assistant", "a")]
PLAIN = [
    PAIR,
    {"conversation": [{"human": "q", "assistant": "a"}]},
    {"input": {"messages": PAIR[:1]}, "output": PAIR[1]},
    {"prompt": json.dumps(PAIR[:1]), "completion": repr(PAIR[1:])},
    {"messages": PAIR[:1], "response": "a"},
    {"prompt": "q", "completion": "a<|im_end|>\n"},
    {"prompt": "q", "completion": "a", "label": True},
    {"prompt": "q", "chosen": "a", "rejected": "b"},
    {"prompt": "q", "chosen": PAIR, "rejected": [PAIR[0], say("assistant", "b")]},
    {"chosen": PAIR, "rejected": [PAIR[0], say("assistant", "b")]},
    {"conversations": PAIR[:1], "chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "b"}},
    {"input": {"messages": PAIR[:1]}, "preferred_output": PAIR[1:], "non_preferred_output": [say("assistant", "b")]},
]


def test_other_ways_to_write_a_question_and_its_answer(marked, config):
    config["train"]["objective"] = "sft"
    assert marked("a.jsonl", "\n".join(map(json.dumps, PLAIN))) == ["U:q¶A:⟦a¶⟧"] * len(PLAIN)


def test_a_pair_that_is_templated_already(marked):
    prompt = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    rows = [{"prompt": prompt, "completion": completion} for completion in ("a", "a<|im_end|>")]
    assert marked(rows) == ["U:q¶A:⟦a¶⟧"] * 2


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"loss_weight": 0.0}, {"masked": 1}]
)
@pytest.mark.parametrize("learn", ["answers", "all"])
def test_what_is_marked_is_never_learned(marked, flag, learn):
    (shown,) = marked([{"messages": [PAIR[0], say("assistant", "wrong", **flag), *PAIR]}], learn=learn)
    assert shown.endswith("a¶⟧")
    assert all("wrong" not in stretch.partition("⟧")[0] for stretch in shown.split("⟦")[1:])


def test_a_part_of_an_answer_may_be_marked(marked):
    parts = [text("red"), text(" green") | {"loss_weight": 0}, text(" blue")]
    assert marked([{"messages": [PAIR[0], say("assistant", parts)]}]) == ["U:q¶A:⟦red⟧ green⟦ blue¶⟧"]


def test_a_row_that_is_labelled_bad_is_no_answer(marked, config):
    config["train"]["objective"] = "sft"
    rows = [{"prompt": "q", "completion": answer, "label": answer == "a"} for answer in ("b", "a", "c")]
    assert marked(rows) == ["U:q¶A:⟦a¶⟧"]
    assert marked("a.csv", "prompt,completion,ok\nq,b,0\nq,a,1\n", columns={"label": "ok"}) == ["U:q¶A:⟦a¶⟧"]


@pytest.mark.parametrize(
    ("answer", "key"),
    [
        (say("assistant", "a", mood="glad"), "mood"),
        (say("assistant", [text("a") | {"style": "bold"}]), "style"),
        (say("assistant", "a", tool_calls=[{"function": {"name": "f", "kwargs": {"n": 1}}}]), "kwargs"),
    ],
)
def test_a_key_that_would_not_be_read_stops_the_run(marked, answer, key):
    rows = [{"messages": PAIR}, {"messages": [PAIR[0], answer]}]
    with pytest.raises(UserError, match=f"row 2: .*message 2 has the key '{key}'.*data.ignore"):
        marked(rows)
    assert len(marked(rows, ignore=[key])) == 2
