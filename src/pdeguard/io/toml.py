"""A TOML file of sections, as people type them."""

import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pdeguard.errors import InputError
from pdeguard.io.tables.encoding import decode


def read_sections(path: Path, words: Collection[str]) -> dict[str, Any]:
    """The file's sections, in lower case, as are their keys and the values of the keys in `words`."""

    def lowered(table: dict[str, Any]) -> dict[str, Any]:
        keys = [key.lower() for key in table]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise InputError(f"{path} gives {twice!r} twice, in different letter cases. Keep one.")
        return dict(zip(keys, table.values(), strict=True))

    def section(given: Any) -> Any:
        if not isinstance(given, dict):
            return [section(one) for one in given] if isinstance(given, list) else given
        pairs = lowered(given).items()
        return {
            key: value.lower() if key in words and isinstance(value, str) else value for key, value in pairs
        }

    text = decode(path).text
    try:
        return {name: section(given) for name, given in lowered(tomllib.loads(text)).items()}
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        raise InputError(
            f"{path} is not valid TOML: {error}, in {line.strip()!r:.80}. "
            'Write key = value, with names in straight "quotes" and numbers like -1.5.'
        ) from None
