"""The text of a file that a person saved."""

from pathlib import Path

import charset_normalizer

from pdeguard.errors import InputError
from pdeguard.io.arrays import check_size

# The first that can decode a file is taken. The last decodes any bytes, and gives them back unchanged.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode(path: Path) -> tuple[str, str]:
    """The text, and the encoding that gives its bytes back."""
    check_size(path, 8 * path.stat().st_size)
    decodings = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=float("inf"))
    best = min(decodings, key=lambda decoding: ENCODINGS.index(decoding.encoding), default=None)
    if best is None or not (text := str(best)).strip() or "\0" in text:
        raise InputError(f"{path} is empty, or is not text. Save it as plain text in UTF-8.")
    return text, "utf_8_sig" if best.bom and best.encoding == "utf_8" else best.encoding
