"""Numbers as people spell them in a table's cells: either decimal mark, with or without thousands."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BLANK = r"(?i)^(|-|[+-]?nan|na|#?n/a|null|none)$"
_GROUPS = {".": "[, '\u00a0\u202f\u2019]", ",": "[. '\u00a0\u202f\u2019]"}


def _pattern(mark: str) -> str:
    whole = rf"\d+|[1-9]\d?\d?({_GROUPS[mark]}\d\d\d)+"
    return rf"(?i)^[-+−]?((({whole})([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|inf)$"


NUMBER = {mark: _pattern(mark) for mark in ".,"}
ANY_NUMBER = "|".join(NUMBER.values())


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which of the text `cells` match a regular expression."""
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def all_numbers(cells: list[str]) -> bool:
    """Whether each cell is a number or stands for none."""
    return bool(matches(pa.array(cells), f"{ANY_NUMBER}|{BLANK}").all())


def is_number(cell: str) -> bool:
    """Whether a cell is written as a number, or as a word for none such as nan."""
    return bool(cell) and all_numbers([cell])


def decimal_marks(cells: pa.Array) -> dict[str, int]:
    """The marks that some cell proves, each with the first such cell. `1.234` proves neither."""
    point, comma = matches(cells, NUMBER["."]), matches(cells, NUMBER[","])
    proofs = {".": point & ~comma, ",": comma & ~point}
    return {mark: int(proof.argmax()) for mark, proof in proofs.items() if proof.any()}


def parse(cells: pa.Array, mark: str) -> np.ndarray:
    """The nearest float64 to each cell, and NaN for one that is not a number."""
    digits = pc.replace_substring_regex(
        pc.if_else(matches(cells, NUMBER[mark]), cells, "nan"), _GROUPS[mark], ""
    )
    digits = pc.replace_substring(pc.replace_substring(digits, mark, "."), "\u2212", "-")
    return np.array(digits.cast(pa.float64()))
