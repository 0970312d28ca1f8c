"""The tokenizer that a GGUF file describes. transformers' converter guesses where it doesn't know the splitter."""

from typing import Any

import gguf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from qlora_kit.errors import UserError

# llama.cpp has each way of splitting text built in, under a name. A wrong name would silently give other tokens.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}" + _REST.replace(r"[\r\n]*|", r"[\r\n/]*|")
SPLITTERS = {
    ("bytes and words",): "gpt-2",
    ("digits", "bytes and words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (
        _WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+") + r"\p{N}" + _REST.replace(r"\p{L}", r"\p{L}\p{M}"),
        "bytes",
    ): "qwen35",
    (_TEKKEN, "bytes"): "tekken",
}


def read_tokenizer(metadata: dict[str, Any]) -> PreTrainedTokenizerFast:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, kinds = own["tokens"], gguf.TokenType
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    while tokens[len(vocabulary) - 1].startswith("[PAD"):  # rows of the embeddings that no token has
        vocabulary.popitem()
    if own["model"] == "gpt2":
        backend = _byte_level(own, vocabulary)
    elif own["model"] in ("llama", "gemma4"):
        backend = _sentencepiece(own, vocabulary)
    else:
        raise UserError(f"its kind of tokenizer ({own['model']}) is unknown")
    for token, kind in zip(tokens, own["token_type"], strict=True):
        if kind in (kinds.CONTROL, kinds.USER_DEFINED) and token in vocabulary:
            backend.add_tokens([AddedToken(token, normalized=False, special=kind == kinds.CONTROL)])
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    named = {role: tokens[own[f"{key}_token_id"]] for role, key in roles.items() if f"{key}_token_id" in own}
    if own.get("add_bos_token", own["model"] == "llama" or own.get("pre") in ("llama-bpe", "tekken")):
        bos = named["bos_token"]
        backend.post_processor = processors.TemplateProcessing([bos, "$A"], None, [(bos, vocabulary[bos])])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=own.get("tokenizer.chat_template"), **named)


def _merges(own: dict[str, Any]) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ")) for merge in own["merges"]]


def _byte_level(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    steps = next((steps for steps, name in SPLITTERS.items() if name == own.get("pre")), None)
    if not steps:
        raise UserError(f"its way of splitting text ({own.get('pre')}) is unknown")
    named = {
        "bytes and words": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "digits": pre_tokenizers.Digits(individual_digits=True),
    }
    backend = Tokenizer(models.BPE(vocabulary, _merges(own), ignore_merges=own["pre"] in ("llama-bpe", "tekken")))
    splitters = [named.get(step) or pre_tokenizers.Split(Regex(step), "isolated") for step in steps]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(splitters), decoders.ByteLevel()
    return backend


def _sentencepiece(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    vocabulary = {token if token.strip(" ") else token.replace(" ", "▁"): id_ for token, id_ in vocabulary.items()}
    if "merges" in own:
        merges = _merges(own)
    else:
        merges = generate_merges(vocabulary, {token: own["scores"][id_] for token, id_ in vocabulary.items()})
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    adds_space = own.get("add_space_prefix", own["model"] == "llama")
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * adds_space, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * adds_space])
    return backend
