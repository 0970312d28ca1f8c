"""Each vendor's way to write a conversation, turned into ours. Nothing else in the kit knows of these.

Our parts are objects with a `type`: `text` and `reasoning` have a `text`; `tool_call` has an `id`, a `name` and
`arguments`; `tool_result` has an `id`, a `name` and a `content`.
"""

from collections.abc import Mapping
from typing import Any

from qlora_kit.data.rows.values import Fields, as_text, structured
from qlora_kit.errors import UserError

Part = dict[str, Any]

TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
REASONING_TYPES = ("reasoning", "thinking", "reasoning_text", "summary_text")
# Gemini's and Bedrock's parts have no type, but a key that names it.
PART_KEYS = frozenset(
    "type text functionCall function_call functionResponse function_response inlineData inline_data fileData file_data "
    "toolUse toolResult reasoningContent cachePoint image video audio document".split()
)
GEMINI_COLUMNS = {"contents": "messages", "systemInstruction": "system", "system_instruction": "system"}
RESPONSES_COLUMNS = {"instructions": "system"}
RESPONSES_ITEMS = ("message", "reasoning", "function_call", "function_call_output")


def plain_row(row: Any) -> Any:
    """With its conversation in the columns that we know."""
    if isinstance(row, list):
        return {"messages": row}
    if not isinstance(row, Mapping):
        raise UserError(f"a row must be an object with named fields, not {type(row).__name__}.")
    if isinstance(row.get("input"), dict) and "messages" in row["input"]:  # OpenAI's evals and preferences
        inner = {"input" if key == "messages" else key: value for key, value in row["input"].items()}
        return _joined({key: value for key, value in row.items() if key != "input"}, inner)
    if isinstance(row.get("contents"), list):  # Gemini
        return _renamed(row, GEMINI_COLUMNS)
    if isinstance(row.get("toolConfig"), dict):  # Bedrock
        return _joined({key: value for key, value in row.items() if key != "toolConfig"}, row["toolConfig"])
    if "instructions" in row and "input" in row and is_responses_items(row.get("output")):
        return _renamed(row, RESPONSES_COLUMNS)
    return row


def own_names(row: Any, plain: Mapping[str, Any]) -> dict[str, str]:
    """What the file calls the columns that `plain_row` has renamed."""
    names = (GEMINI_COLUMNS | RESPONSES_COLUMNS).items() if isinstance(row, Mapping) and row is not plain else ()
    return {ours: theirs for theirs, ours in names if theirs in row and theirs not in plain}


def _renamed(row: Mapping[str, Any], names: dict[str, str]) -> dict[str, Any]:
    others = {key: value for key, value in row.items() if key not in names}
    return _joined(others, {new: row[old] for old, new in names.items() if old in row})


def _joined(row: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    if clashes := [key for key in more if row.get(key) not in (None, more[key])]:
        raise UserError(f"it gives '{clashes[0]}' twice, in two ways.")
    return row | dict(more)


def is_responses_items(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(v, dict) and v.get("type") in RESPONSES_ITEMS for v in value)


def plain_turns(turn: Any) -> list[Any]:
    """Messages with a role and a content, for what stands in a list of messages and is something else."""
    if not isinstance(turn, dict) or "role" in turn or "from" in turn:
        return [turn]
    if turn.get("type") in ("reasoning", "function_call"):  # OpenAI Responses: pieces of one answer
        return [{"role": "tool_call", "content": [turn]}]
    if turn.get("type") == "function_call_output":
        return [{"role": "tool", "content": [turn]}]
    for question, answer in (("human", "assistant"), ("user", "assistant"), ("input", "output")):  # an exchange
        if question in turn and answer in turn:
            others = {key: value for key, value in turn.items() if key not in (question, answer, "system")}
            system = [{"role": "system", "content": turn["system"]}] if turn.get("system") else []
            asked = {"role": "user", "content": turn[question]}
            return [*system, asked, {"role": "assistant", "content": turn[answer], **others}]
    return [turn]


def plain_part(part: Fields) -> Part | None:
    """Takes the keys that it reads. None for a part that says nothing."""
    kind = part.take("type")
    if kind in TEXT_TYPES or (kind is None and "text" in part):
        is_thought = part.take("thought")  # Gemini
        return {"type": "reasoning" if is_thought else "text", "text": part.take("text", "value", "content", "refusal")}
    if kind in REASONING_TYPES:
        return {"type": "reasoning", "text": _reasoning(part)}
    if kind == "redacted_thinking" or "cache_point" in part:  # encrypted, or only a marker
        part.take("data"), part.take("cache_point")
        return None
    if "reasoning_content" in part:  # Bedrock
        content = part.inner(part.take("reasoning_content"), "reasoningContent")
        return {"type": "reasoning", "text": (content.take("reasoning_text") or {}).get("text")}
    if kind in ("tool_use", "tool_call", "function_call", "function"):
        return plain_call(part)
    if kind in ("tool_result", "tool_response", "function_call_output"):
        return _result(part)
    for key, read in (
        ("function_call", plain_call),
        ("tool_use", plain_call),
        ("function_response", _result),
        ("tool_result", _result),
    ):
        if kind is None and key in part:  # Gemini and Bedrock
            inner = part.inner(part.take(key), key)
            found = read(inner)
            inner.finish()
            return found
    raise UserError(f"{part.what} is of type '{kind or next(iter(part.left), '')}'; only text can be trained on.")


def _reasoning(part: Fields) -> str:
    """OpenAI Responses gives a summary, and from open models the reasoning itself too."""
    summary, text = part.take("summary"), part.take("text", "thinking", "value", "content")
    text = text or summary
    if not isinstance(text, list):
        return as_text(text)
    return "\n\n".join(as_text(piece.get("text") if isinstance(piece, dict) else piece) for piece in text)


def plain_call(call: Fields) -> Part:
    call.take("type")
    id_ = call.take("call_id", "tool_use_id") or call.take("id")
    wrapped = call.take("function", "value", "tool_call")  # LLaMA-Factory's is JSON text
    function = call if wrapped is None else call.inner(structured(wrapped, call.what), "the function")
    name, arguments = function.take("name"), function.take("arguments", "parameters", "args", "input")
    if not isinstance(name, str):
        raise UserError(f"{call.what} has no function name.")
    arguments = structured(arguments or {}, f"the arguments of {call.what}")
    if not isinstance(arguments, dict):
        raise UserError(f"the arguments of {call.what} must be an object.")
    if function is not call:
        function.finish()
    return {"type": "tool_call", "id": id_, "name": name, "arguments": arguments}


def _result(result: Fields) -> Part:
    return {
        "type": "tool_result",
        "id": result.take("call_id", "tool_use_id", "tool_call_id") or result.take("id"),
        "name": result.take("name"),
        "content": result.take("content", "output", "response", "value"),
        "is_error": result.take("is_error") or result.take("status") == "error",
    }


def plain_tools(tool: Any) -> list[dict[str, Any]]:
    """In OpenAI's form, which chat templates take."""
    if not isinstance(tool, dict):
        raise UserError("the tools must be a list of function schemas.")
    if declared := tool.get("functionDeclarations") or tool.get("function_declarations"):  # Gemini
        return [plain for function in declared for plain in plain_tools(function)]
    if "function" in tool:
        return [tool]
    function = dict(tool.get("toolSpec", tool))  # Bedrock
    if "name" not in function:
        raise UserError(f"a tool has no name: {as_text(tool)[:80]}. Only functions can be trained on.")
    if function.get("type") in ("function", "custom"):  # OpenAI Responses and Anthropic
        del function["type"]
    function.pop("cache_control", None)
    for key in function.keys() & {"input_schema", "inputSchema", "parametersJsonSchema"}:
        schema = structured(function.pop(key), "a tool's schema")
        function["parameters"] = schema.get("json", schema) if isinstance(schema, dict) else schema
    return [{"type": "function", "function": function}]
