"""Which of a file's rows an objective can use, and why it can't use the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qlora_kit.data.store import Store
from qlora_kit.errors import UserError

MAX_LEFT_OUT = 0.05
OF_PAIRS = ("dpo", "orpo")

# An item is what `batch_size` counts: a window of text, or a row with all of its sequences.
ITEM = np.dtype(
    {
        "names": ["source", "store", "record", "records", "row", "longest", "tokens", "prompt", "digest"],
        "formats": ["i4", "i4", "i8", "i4", "i8", "i4", "i8", "i4", "u8"],
    }
)
LeftOut = list[dict[str, Any]]  # file, row, tokens and reason; cut rows too


def fitting_objective(stores: Sequence[Store]) -> str:
    """For `train.objective: auto`."""
    if any(store.column("is_bad").any() for store in stores):
        return "kto"
    return "dpo" if any(store.rejected for store in stores) else "sft"


def select(store: Store, objective: str, max_length: int, truncate: bool) -> tuple[np.ndarray, LeftOut]:
    starts, lengths, is_bad = np.flatnonzero(store.column("opens")), store.column("length"), store.column("is_bad")

    def over_each(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return operation.reduceat(values, starts)

    has_good, has_bad = over_each(np.logical_or, ~is_bad), over_each(np.logical_or, is_bad)
    good, bad = (over_each(np.add, store.column("digest") * side) for side in (~is_bad, is_bad))
    longest, first_learned = over_each(np.maximum, lengths), store.column("first_learned")
    earliest = over_each(np.minimum, first_learned)
    # Cutting may take a conversation's later answers, but not one that is to be compared.
    needed = earliest if objective == "sft" else over_each(np.maximum, first_learned)

    items = np.zeros(len(starts), ITEM)
    items["record"], items["records"] = starts, np.diff(starts, append=len(lengths))
    items["row"], items["digest"] = store.column("row")[starts], good + 3 * bad  # so that swapping them changes it
    items["tokens"], items["longest"] = over_each(np.add, lengths.clip(max=max_length)), longest.clip(max=max_length)
    items["prompt"] = earliest

    reasons = {  # the first that holds counts
        "labelled bad": ~has_good & (objective != "kto"),
        "nothing to learn": earliest < 0,
        "no rejected answer": ~has_bad & (objective in OF_PAIRS),
        "equal answers": good == bad,
        "too long": needed >= max_length if truncate else longest > max_length,
    }
    is_left_out = np.any(list(reasons.values()), axis=0)
    noted = np.flatnonzero(is_left_out | (longest > max_length))
    names = np.select([holds[noted] for holds in reasons.values()], list(reasons), "truncated").tolist()
    left_out = [
        {"file": store.name, "row": int(items["row"][index]), "tokens": int(longest[index]), "reason": name}
        for index, name in zip(noted, names, strict=True)
    ]
    return items[~is_left_out], left_out


def check_left_out(left_out: LeftOut, rows: int, are_any_kept: bool, max_length: int, too_long: str) -> None:
    def too_many(reason: str, may_be_many: bool = False) -> LeftOut:
        found = [row for row in left_out if row["reason"] == reason]
        return found if not are_any_kept or (len(found) > MAX_LEFT_OUT * rows and not may_be_many) else []

    def first(found: LeftOut) -> str:
        return f"starting with {found[0]['file']}, row {found[0]['row']}"

    if long := too_many("too long", may_be_many=too_long != "stop"):
        raise UserError(
            f"{len(long):,} of {rows:,} rows are longer than {max_length:,} tokens, {first(long)}. Raise "
            f"data.max_length (the longest has {max(row['tokens'] for row in long):,}), or set data.too_long to drop "
            "or truncate."
        )
    if empty := too_many("nothing to learn"):
        raise UserError(
            f"{len(empty):,} of {rows:,} rows have nothing to learn (no answer, an empty one, or a weight of 0), "
            f"{first(empty)}. Mend or remove them."
        )
    if single := too_many("no rejected answer"):
        raise UserError(
            f"{len(single):,} of {rows:,} rows have no rejected answer, {first(single)}, and DPO and ORPO learn from "
            "pairs. Set train.objective to sft, to learn only the good answers; or to kto, to learn from the bad too."
        )
    if too_many("equal answers", may_be_many=True):
        raise UserError("The two answers of every pair are the same, so there is nothing to learn.")
    if not are_any_kept:
        raise UserError("Every row is labelled as a bad answer, so there is nothing to learn.")
