"""From rendered text to tokens, each marked as learned or not."""

from collections.abc import Iterator

from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.tokens import Encoder
from qlora_kit.data.turns import Turn
from qlora_kit.packing import common_length

Marked = tuple[list[int], bytearray]  # token ids, and 1 for each that is learned


def mark_texts(chat: ChatFormat, texts: list[str], window: int) -> list[list[Marked]]:
    """Each text's windows. They overlap by one token, so that every token is predicted exactly once."""
    stops = tuple(chat.tokenizer.convert_ids_to_tokens(chat.stop_ids))
    end = chat.tokenizer.eos_token_id if chat.tokenizer.eos_token else chat.stop_ids[0]
    results = []
    for text, ids in zip(texts, chat.encoder.encode(texts), strict=True):
        ids = ids if ids[:1] == chat.bos else chat.bos + ids
        ids = ids if text.rstrip().endswith(stops) else [*ids, end]
        starts = range(0, len(ids) - 1, window - 1) if text.strip() else ()
        windows = [ids[start : start + window] for start in starts]
        results.append([(ids, bytearray(b"\0" + b"\1" * (len(ids) - 1))) for ids in windows])
    return results


def mark_conversations(chat: ChatFormat, conversations: list[list[Turn]], learn_all: bool) -> list[list[Marked]]:
    """Each conversation's tokens: one sequence, or several if the template rewrites earlier turns."""
    texts = []
    for turns in conversations:
        for place, turn in enumerate(turns):
            context = turns[place - 1].end + turn.context if turn.follows else turn.context
            texts += [context, context + turn.answer]
    encoded, results = iter(zip(texts, chat.encoder.encode(texts), strict=True)), []
    endings = {(turns[-1].end, turns[-1].rest) for turns in conversations if turns}
    rests = {ending: chat.encoder.after(*ending) for ending in endings}
    for turns in conversations:
        sequences = _sequences(chat.encoder, turns, encoded, learn_all)
        if sequences:
            rest = rests[turns[-1].end, turns[-1].rest]
            sequences[-1] = (sequences[-1][0] + rest, sequences[-1][1] + bytes(len(rest)))
        results.append(sequences)
    return results


def _sequences(
    encoder: Encoder, turns: list[Turn], encoded: Iterator[tuple[str, list[int]]], learn_all: bool
) -> list[Marked]:
    sequences: list[Marked] = []
    as_history: list[int] = []  # the tokens of all the text so far, as a later prompt has them
    is_history = False  # whether the latest sequence is just those
    for turn in turns:
        (text, context), (_, whole) = next(encoded), next(encoded)
        is_clean = whole[: len(context)] == context  # or a token would span the seam, which it can't at inference
        answer = whole[len(context) :] if is_clean else encoder.after(None, turn.answer)
        marks = _marks(encoder, turn, answer, (text, len(context)) if is_clean else None)
        if turn.follows and is_history:
            new = context[1:]  # after the end token of the answer before
        else:
            new = _begin_sequence(sequences, as_history + context[1:] if turn.follows else context, learn_all)
        ids, learned = sequences[-1]
        ids += new + answer
        learned += bytes([learn_all]) * (len(ids) - len(answer) - len(learned)) + marks
        learned[0] = 0
        if turn.follows:
            as_history += whole[1:]
        else:
            as_history = list(whole)
        is_history = is_clean
    return sequences


def _begin_sequence(sequences: list[Marked], context: list[int], learn_all: bool) -> list[int]:
    """Unless the context goes on from the latest. Returns the tokens of it that are still to be added."""
    latest = sequences[-1][0] if sequences else []
    if latest and context[: len(latest)] == latest:
        return context[len(latest) :]
    seen = common_length(latest, context) if learn_all else 0
    sequences.append(([], bytearray(seen)))  # what an earlier sequence has learned is not learned twice
    return context


def _marks(encoder: Encoder, turn: Turn, answer: list[int], context: tuple[str, int] | None) -> bytearray:
    """`context` is the text that the answer was tokenized after, and its count of tokens."""

    def tokens_in(end: int) -> tuple[int, bool]:
        """The whole ones in the answer's first characters, and whether another starts there."""
        part = (
            encoder.encode([context[0] + turn.answer[:end]])[0][context[1] :]
            if context
            else encoder.after(None, turn.answer[:end])
        )
        whole = common_length(part, answer)
        return whole, whole < len(part)

    marks = bytearray(b"\1" * len(answer))
    for start, end in turn.skipped:
        first, last = tokens_in(start)[0], min(len(answer), sum(tokens_in(end)))
        marks[first:last] = bytes(last - first)
    return marks
