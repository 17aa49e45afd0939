"""The text of a file that a person saved."""

from pathlib import Path
from typing import NamedTuple

from pdeguard.errors import InputError
from pdeguard.io.arrays import check_size

# For a file with no byte order mark. The last decodes any bytes, and gives them back unchanged.
ENCODINGS = ["utf-8", "cp1252", "latin-1"]


class Decoded(NamedTuple):
    """A file's bytes are `(mark + text).encode(encoding)`."""

    text: str
    encoding: str
    mark: str


def decode(path: Path) -> Decoded:
    """The text of a file, and how to write it again."""
    from bs4 import UnicodeDammit

    check_size(path, 8 * path.stat().st_size)
    found = UnicodeDammit(path.read_bytes(), user_encodings=ENCODINGS)
    if not (text := found.unicode_markup or "").strip() or "\0" in text:
        raise InputError(f"{path} is empty, or is not text. Save it as plain text in UTF-8.")
    return Decoded(text, str(found.original_encoding), "\ufeff" if found.detector.sniffed_encoding else "")
