"""Units as powers of their symbols, enough to tell `kg` from `kg m-2` and to multiply them."""

import re
from collections import Counter

LENGTHS = {"m": 1.0, "km": 1e3, "cm": 1e-2} | {
    f"{prefix}{word}{plural}": size
    for prefix, size in (("", 1.0), ("kilo", 1e3), ("centi", 1e-2))
    for word in ("meter", "metre")
    for plural in ("", "s")
}
PRESSURES = {
    "pa": 1.0,
    "hpa": 100.0,
    "kpa": 1e3,
    "bar": 1e5,
    "dbar": 1e4,
    "decibar": 1e4,
    "atm": 101325.0,
} | (dict.fromkeys(("mb", "mbar", "millibar", "millibars"), 100.0))

_SYMBOLS = {1.0: "m", 1e3: "km", 1e-2: "cm"}
_FACTOR = re.compile(r"(/|per )?\s*([A-Za-z%]+)(?:\^|\*\*)?\(?(-?\d+)?")
_AMOUNT = re.compile(r"[kMGTP]?(g|t|J|W|mol)|kilograms?|grams?|tonnes?|joules?|watts?|moles?")
_TIME = re.compile(r"s|sec|seconds?|min|h|hr|hours?|d|days?|months?|a|yr|years?")
_RAISED, _PLAIN = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"), str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")


def factors(units: str) -> list[tuple[str, int]]:
    """Each symbol with its power: `kg/m^2` gives kg 1 and m -2. Nothing cancels."""
    found = _FACTOR.findall(units.translate(_PLAIN))
    return [
        (_SYMBOLS.get(LENGTHS.get(symbol, 0), symbol), int(power or 1) * (-1 if over else 1))
        for over, symbol, power in found
    ]


def product(*units: str | None) -> str | None:
    """The units multiplied and written for a reader. None stands for unknown ones."""
    if None in units:
        return None
    powers: Counter[str] = Counter()
    for symbol, power in (factor for one in units for factor in factors(one or "")):
        powers[symbol] += power
    return " ".join(symbol + str(n).translate(_RAISED) * (n != 1) for symbol, n in powers.items() if n)


def length_power(units: str) -> int:
    """The power of length, such as -2 for an amount per area."""
    return sum(power for symbol, power in factors(units) if symbol in LENGTHS)


def is_amount(units: str) -> bool:
    """Whether these measure an amount in a cell, or its rate: `kg`, `J`, `m3 s-1`, a bare `m2`."""
    found = factors(units)
    lasting = [(symbol, power) for symbol, power in found if not (power == -1 and _TIME.fullmatch(symbol))]
    if len(lasting) != 1:
        return False
    symbol, power = lasting[0]
    if symbol in LENGTHS:  # m2 s-1 is a diffusivity or a stream function
        return power == 3 or (power == 2 and len(found) == 1)
    return power == 1 and bool(_AMOUNT.fullmatch(symbol))
