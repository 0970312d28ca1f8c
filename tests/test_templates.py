"""Every chat template that the trl package ships, token for token against `apply_chat_template`."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from qlora_kit import UserError
from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.shapes import interpret
from qlora_kit.hub import Repo

import tiny
from driving import learned_runs

TRL = find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
# These take only lists of image and text parts, so they are not text templates.
MULTIMODAL = ("idefics", "llava", "smolvlm.", "smolvlm_training")

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "SECRET tool", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ONE = [say("user", "SECRET one"), say("assistant", "First answer.")]
TWO = [say("user", "SECRET two"), say("assistant", "Second\n\nanswer, 42")]
RESULT = say("tool", "SECRET result", tool_call_id="abcdefghi", name="forecast")
CONVERSATIONS = {
    "single turn": {"messages": ONE},
    "multi-turn": {"messages": ONE + TWO + ONE},
    "system prompt": {"messages": [say("system", "SECRET rule"), *ONE, *TWO]},
    "tools": {"messages": [ONE[0], say("assistant", "", tool_calls=[CALL]), RESULT, ONE[1], *TWO], "tools": TOOLS},
    "reasoning": {"messages": [ONE[0], ONE[1] | {"reasoning_content": "Let me see."}, *TWO]},
}


def chat_format(path, folder):
    """The models' own tokenizers aren't at hand, so the tags that a template spells become special tokens."""
    text, tokenizer = path.read_text(), tiny.make_tokenizer(path.read_text(), eos="</s>")
    tags = re.findall(
        r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant)>", text
    )
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(tags))})
    tokenizer.save_pretrained(folder)
    return ChatFormat(Repo(str(folder)))


def check(chat, row):
    """Returns how the conversation was handled."""
    conversation, tokenizer = interpret(row, {}), chat.tokenizer
    (sequences,) = chat.mark_conversations([chat.template.turns(conversation)], learn_all=False)
    runs = [
        run for ids, learned in sequences for run in learned_runs(tokenizer, {"input_ids": ids, "learned": learned})
    ]
    written = chat.template.adapt(conversation)
    places = [index for index, message in enumerate(written.messages) if message["role"] == "assistant"]
    originals = [message for message in row["messages"] if message["role"] == "assistant"]
    for (context, text), index, message in zip(runs, places, originals, strict=True):
        expected = tokenizer.apply_chat_template(written.messages[:index], written.tools, add_generation_prompt=True)
        assert context == expected["input_ids"]
        assert message["content"] in text and message.get("reasoning_content", "") in text
        assert "tool_calls" not in message or ("forecast" in text and "Oslo" in text)
        assert "SECRET" not in text
        assert text.endswith(tuple(tokenizer.convert_ids_to_tokens(chat.stop_ids)))
    given = [m["content"] for m in row["messages"] if m["role"] != "assistant"] + ["SECRET tool"] * ("tools" in row)
    assert all(any(text in tokenizer.decode(context) for context, _ in runs) for text in given)
    return "as it is" if (written.messages, written.tools) == (conversation.messages, conversation.tools) else "as text"


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
def test_all_templates(tmp_path, subtests):
    counts = {kind: Counter() for kind in CONVERSATIONS}
    for path in TEMPLATES:
        if path.name.startswith(MULTIMODAL):
            with pytest.raises(UserError, match="The chat template of"):
                chat_format(path, tmp_path)
            continue
        chat = chat_format(path, tmp_path)
        for kind, row in CONVERSATIONS.items():
            with subtests.test(f"{path.stem}, {kind}"):
                try:
                    counts[kind][check(chat, row)] += 1
                except UserError as refusal:
                    assert "The chat template of" in str(refusal)
                    counts[kind]["refused"] += 1
                    print(path.stem, kind, refusal)
    print(*(f"{kind}: {dict(count)}" for kind, count in counts.items()), sep="\n")
    assert all(
        count["refused"] < (0.2 if kind == "reasoning" else 0.03) * count.total() for kind, count in counts.items()
    )
