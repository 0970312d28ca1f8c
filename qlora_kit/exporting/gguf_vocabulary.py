"""A tokenizer, in the terms that llama.cpp rebuilds it from."""

import json
import re
from typing import Any

import gguf

from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.conversation import Conversation
from qlora_kit.errors import UserError
from qlora_kit.runs.provenance import Provenance
from qlora_kit.weights.gguf import CONVERTER
from qlora_kit.weights.gguf.tokenizer import SPLITTERS


def add_vocabulary(
    writer: gguf.GGUFWriter, chat: ChatFormat, size: int, provenance: Provenance, architecture: str
) -> None:
    tokenizer, description = chat.tokenizer, json.loads(chat.encoder.backend.to_str())
    model, kinds = description["model"], gguf.TokenType
    splitter = SPLITTERS.get(tuple(map(_step, _steps(description["pre_tokenizer"], "pretokenizers"))))
    normalizers = {step["type"] for step in _steps(description["normalizer"], "normalizers")}
    is_sentencepiece = model.get("byte_fallback") and "▁" in model["vocab"] and normalizers <= {"Prepend", "Replace"}
    if model["type"] != "BPE" or not (is_sentencepiece or (splitter and normalizers <= {"NFC"})):
        raise UserError(f"GGUF export doesn't know this model's kind of tokenizer. {CONVERTER}")

    by_id = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    tokens = [by_id.get(id_, f"[PAD{id_}]") for id_ in range(size)]
    types = [kinds.NORMAL if id_ in by_id else kinds.UNUSED for id_ in range(size)]
    for id_, token in tokenizer.added_tokens_decoder.items():
        if id_ < size:
            is_control = token.content in chat.encoder.control_tokens or id_ in chat.stop_ids
            types[id_] = kinds.CONTROL if is_control else kinds.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if is_sentencepiece and architecture == "gemma4":  # it follows the merges themselves
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(merge) for merge in merges])
    elif is_sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])  # it merges by score
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    for byte in range(256) if is_sentencepiece else ():
        if f"<0x{byte:02X}>" in model["vocab"]:  # Gemma has a plain token for the tab
            types[model["vocab"][f"<0x{byte:02X}>"]] = kinds.BYTE
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    # The format has three places for tokens that end an answer. The template's own come first.
    other_stops = [id_ for id_ in chat.stop_ids if id_ != tokenizer.eos_token_id]
    for add, id_ in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
        add(id_)
    ids = {writer.add_bos_token_id: tokenizer.bos_token_id, writer.add_eos_token_id: tokenizer.eos_token_id}
    ids |= {writer.add_unk_token_id: tokenizer.unk_token_id, writer.add_pad_token_id: tokenizer.pad_token_id}
    for add, id_ in ids.items():
        if id_ is not None:
            add(id_)
    _add_template(writer, chat, provenance, is_sentencepiece)


def _add_template(writer: gguf.GGUFWriter, chat: ChatFormat, provenance: Provenance, is_sentencepiece: bool) -> None:
    """With the settings that make llama.cpp's tokens those of training. Chats and plain text may need others."""
    template, tokenizer = chat.portable_template(provenance.system, provenance.needs_repairs), chat.tokenizer
    opening = chat.prompt(Conversation([{"role": "user", "content": "a"}], [False]))
    # It puts a BOS before any chat that lacks one.
    writer.add_add_bos_token(bool(chat.bos) and (opening[:1] == chat.bos or not provenance.has_conversations))
    writer.add_add_eos_token(False)
    if is_sentencepiece:  # It adds a space at the start and after each special token, or else at neither.
        at_start = tokenizer.tokenize("a")[0].startswith("▁")
        after_token = tokenizer.tokenize(f"{chat.template.end}a")[1].startswith("▁")
        writer.add_add_space_prefix(after_token if provenance.has_conversations else at_start)
        opens_with_text = opening[0] not in tokenizer.added_tokens_decoder
        if provenance.has_conversations and at_start and not after_token and opens_with_text:
            template = "{{ ' ' }}" + template
    # llama-server turns thinking on unless it is told otherwise.
    if re.search(r"set enable_thinking = enable_thinking . default.[Ff]alse", template):
        template = "{% set enable_thinking = false %}\n" + template
    writer.add_chat_template(template)


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return part.get(key, [part]) if part else []


def _step(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "bytes and words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    return step["pattern"].get("Regex", "") if step["type"] == "Split" else step["type"]
