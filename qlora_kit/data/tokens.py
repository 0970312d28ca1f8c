"""Text to token ids, for text that a chat template has rendered.

A tokenizer starts afresh at each control token, so text is cut there and each distinct chunk is encoded once. The
many contexts of one conversation, and a system prompt that thousands of rows repeat, then cost next to nothing.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer

from qlora_kit.errors import UserError

# Unicode noncharacters, which are reserved for a program's own use.
ESCAPE = "\ufdd0"  # inside a control token's spelling, it keeps that spelling plain text
ANCHOR = "\ufdd1"  # merges with nothing, so text after it is encoded as the middle of a sequence

MARKUP = re.compile("think|thought|reason|tool|python|function|arg_|image", re.IGNORECASE)


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


class Encoder:
    def __init__(self, tokenizer: Any, frame: str):
        """`frame` is a plain conversation as rendered: its added tokens are control tokens, flagged special or not."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"{type(tokenizer).__name__} is not backed by the `tokenizers` library (tokenizer.json).")
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        control = [t for t in added if (t.special or t.content in frame) and not MARKUP.search(t.content)]
        self.control_tokens = {token.content for token in control}
        self.control = re.compile(_any_of(self.control_tokens))
        # A token that swallows the space before it, or is matched after normalization, is no clean cut.
        self._cut = re.compile(_any_of(t.content for t in control if not (t.lstrip or t.normalized or t.single_word)))

    def starts_afresh_at(self, token: str) -> bool:
        """Whether what comes before that token has no bearing on the tokens from there on."""
        return bool(self._cut.fullmatch(token))

    def escape(self, value: Any) -> Any:
        """Mark the control tokens that a message spells, at any depth, so that they stay text."""
        if isinstance(value, str):
            return self.control.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, texts: list[str]) -> list[list[int]]:
        cuts = [[0, *(found.start() for found in self._cut.finditer(text) if found.start()), None] for text in texts]
        chunked = [[text[a:b] for a, b in pairwise(cut)] for text, cut in zip(texts, cuts, strict=True)]
        distinct = list({chunk: None for chunks in chunked for chunk in chunks})
        encoded = self.backend.encode_batch_fast(distinct, add_special_tokens=False)
        ids = {c: self._with_escapes(c) if ESCAPE in c else e.ids for c, e in zip(distinct, encoded, strict=True)}
        results: list[list[int]] = [[] for _ in texts]
        for result, chunks in zip(results, chunked, strict=True):
            for chunk in chunks:
                result += ids[chunk]
        return results

    def after(self, token: str | None, text: str) -> list[int]:
        """Ids for text that follows a token, or any text: without the leading space that some tokenizers add."""
        lead, whole = self.encode([token or ANCHOR, (token or ANCHOR) + text])
        return whole[len(lead) :]

    def _with_escapes(self, chunk: str) -> list[int]:
        ids: list[int] = []
        for place, piece in enumerate(re.split(f"({self.control.pattern})", chunk)):
            if place % 2:
                ids.append(self.backend.token_to_id(piece))
            elif piece:
                lead = ANCHOR if place else ""
                texts = [lead, lead + piece.replace(ESCAPE, "")]
                anchor, whole = self._literal.encode_batch_fast(texts, add_special_tokens=False)
                ids += whole.ids[len(anchor.ids) :]
        return ids

    @cached_property
    def _literal(self) -> Tokenizer:
        """A twin of the tokenizer that reads control tokens as ordinary text, and keeps all other added tokens."""
        description = json.loads(self.backend.to_str())
        for token in description["added_tokens"]:
            token["special"] = token["content"] in self.control_tokens
        twin = Tokenizer.from_str(json.dumps(description))
        twin.encode_special_tokens = True
        return twin
