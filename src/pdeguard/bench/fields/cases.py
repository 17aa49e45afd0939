"""The test cases of a field problem: fresh ones, or those of a file, in groups that share a parameter."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, numeric, read_arrays, require
from pdeguard.problems.families import FAMILIES, Family

__all__ = ["RANGE", "Group", "fresh_groups", "read_groups"]

RANGE = "range"
LAYOUT = {
    "t": ("cases", "points"),
    "x": ("cases", "points"),
    "u": ("cases", "points"),
    "param": ("cases",),
    "eval_t": (),
    "eval_x": ("positions",),
    "eval_u": ("cases", "positions"),
    "eval_mass": ("cases",),
}


@dataclass(frozen=True)
class Group:
    """`contexts` has the arrays of `Family.contexts`, and `key` is their parameter as text, or `RANGE`."""

    key: str
    parameters: np.ndarray
    contexts: Arrays


def fresh_groups(family: Family, cases: int, seed: int) -> list[Group]:
    """A group for each test value, and last one whose parameters cover the training range."""
    parameters = {f"{value:g}": np.full(cases, float(value)) for value in family.test_values}
    parameters[RANGE] = np.random.default_rng(seed).uniform(*family.parameters, cases)
    return [
        Group(key, values, family.contexts(values, seed=len(parameters) * (seed + 1) + index))
        for index, (key, values) in enumerate(parameters.items())
    ]


def read_groups(path: Path, problem: str) -> list[Group]:
    """A group for each value of `param` in a file with the arrays of `LAYOUT`."""
    arrays = _read(path)
    if not _solves(FAMILIES[problem], arrays):
        others = [name for name, family in FAMILIES.items() if _solves(family, arrays)]
        raise InputError(
            f"{path} holds contexts of {others[0]}, not of {problem}. Run `pdeguard bench {others[0]}`."
            if others
            else f"{path} does not hold contexts of {problem}: at its `param`, the exact solution differs "
            "from `u`, `eval_u` or `eval_mass`. Check the problem and the units."
        )
    groups = []
    for value in np.unique(arrays["param"]):
        rows = arrays["param"] == value
        if rows.sum() < 2:
            raise InputError(
                f"{path} has only 1 context with `param` = {value:g}. A standard error needs 2 or more."
            )
        contexts = {name: arrays[name][rows] for name in "txu"}
        contexts |= {"query_t": arrays["eval_t"], "query_x": arrays["eval_x"]}
        contexts |= {"total": arrays["eval_mass"][rows], "truth": arrays["eval_u"][rows]}
        groups.append(Group(f"{value:g}", arrays["param"][rows], contexts))
    return groups


def _read(path: Path) -> Arrays:
    stored = read_arrays(path)
    require(stored, LAYOUT, path)
    arrays = {name: numeric(stored[name], name).astype(np.float64) for name in LAYOUT}
    arrays["eval_t"] = arrays["eval_t"].squeeze()
    sizes: dict[str, int] = {}
    for name, axes in LAYOUT.items():
        shape = arrays[name].shape
        if 0 in shape or len(shape) != len(axes) or shape != tuple(map(sizes.setdefault, axes, shape)):
            wanted = ", ".join(f"{sizes[axis]} {axis}" if sizes.get(axis) else axis for axis in axes)
            raise InputError(f"`{name}` in {path} has shape {shape}, and must be ({wanted}).")
    if sizes["positions"] < 2 or (np.diff(arrays["eval_x"]) <= 0).any():
        raise InputError(f"`eval_x` in {path} must have at least 2 positions, in increasing order.")
    return arrays


def _solves(family: Family, arrays: Arrays) -> bool:
    """Whether the values are that family's. Rounding may put a few points on the other side of a front."""
    parameter = arrays["param"][:, None]
    pairs = (
        (arrays["u"], family.solution(parameter, arrays["t"], arrays["x"])),
        (arrays["eval_u"], family.solution(parameter, arrays["eval_t"], arrays["eval_x"])),
        (arrays["eval_mass"], family.total(arrays["param"], arrays["eval_t"])),
    )
    return all(np.isclose(given, exact, rtol=0, atol=1e-3).mean() > 0.98 for given, exact in pairs)
