"""Cases, plans, predictions and replays as a table with a row for each case and step.

A signal's own column holds what the plant does: its past at negative steps, then the planned control, the
forecast disturbance and the measured state. A prefix marks every other use, as in `target_level`.
What belongs to a whole case is repeated on each of its rows, so that a spreadsheet can sort and filter them.
"""

import re
from collections import Counter
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, check_size
from pdeguard.io.columns import FLAGS, ROLES, Columns, key
from pdeguard.io.tables import signals
from pdeguard.io.tables.annotations import case_rows
from pdeguard.io.tables.table import DataTable


class ColumnGroup(NamedTuple):
    """Where an array lies in the table: its columns are `prefix` and the names of `role`."""

    array: str
    prefix: str
    role: str
    span: Literal["case", "frames", "steps", "past"]  # no step axis; 0 to steps; 0 to steps - 1; before 0


GROUPS = (
    ColumnGroup("control", "", "control", "steps"),
    ColumnGroup("disturbance", "", "disturbance", "steps"),
    ColumnGroup("state", "", "state", "frames"),
    ColumnGroup("output", "", "output", "frames"),
    *(ColumnGroup(f"history_{role}", "", role, "past") for role in ROLES),
    *(
        ColumnGroup(f"{kind}_{role}", f"{kind}_", role, "frames")
        for kind in ("predicted", "lower", "upper")
        for role in ("state", "output")
    ),
    ColumnGroup("best_effort", "best_effort_", "control", "steps"),
    ColumnGroup("initial", "initial_", "state", "case"),
    ColumnGroup("initial_output", "initial_", "output", "case"),
    ColumnGroup("current_control", "current_", "control", "case"),
    ColumnGroup("target", "target_", "state", "case"),
    ColumnGroup("target", "track_", "state", "frames"),
    ColumnGroup("target_output", "target_", "output", "case"),
    ColumnGroup("target_output", "track_", "output", "frames"),
)
MEASURED = {"state": "initial", "output": "initial_output"}
TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def to_columns(arrays: Arrays, columns: Columns) -> Arrays:
    """The table's columns. Plans get empty ones for the measured state; filled in, they make a replay."""
    count = len(next(arrays[name] for name in ("initial", "predicted_state", "state") if name in arrays))
    arrays = {name: np.broadcast_to(array, np.shape(array) or count) for name, array in arrays.items()}
    labels = arrays.pop("case", np.arange(count))
    if len({str(label).strip() for label in labels} - {""}) < count:
        raise InputError("A table needs a different label for each case. Correct `case`, or write .npz.")
    groups = [group for group in GROUPS if group.array in arrays and _fits(group, arrays)]
    lengths = [(group.span, arrays[group.array].shape[1]) for group in groups if group.span != "case"]
    past = max((length for span, length in lengths if span == "past"), default=0)
    steps = max((length - (span == "frames") for span, length in lengths if span != "past"), default=0)
    step = np.arange(-past, steps + 1)

    table = [
        ("case" if arrays.keys() & {"initial", "predicted_state"} else columns.run, labels.repeat(len(step)))
    ]
    table.append((columns.step, np.tile(step, count)))
    if "plan_id" in arrays:
        table.append(("steps", np.full(count * len(step), steps)))
        for group in GROUPS:
            if group.array in MEASURED.keys() - arrays.keys() and MEASURED[group.array] in arrays:
                arrays[group.array] = np.full_like(arrays[MEASURED[group.array]][:, None], np.nan, float)
                groups = sorted([*groups, group], key=GROUPS.index)
    for name, array in arrays.items():
        if name not in {group.array for group in GROUPS}:
            flat = array.reshape(count, -1).repeat(len(step), 0)
            table += zip(signals.numbered(name, array.shape[1:]), flat.T, strict=True)

    grids: dict[tuple[str, ...], np.ndarray] = {}
    for group in groups:
        array = arrays[group.array]
        if group.span == "case":
            array = array[:, None].repeat(len(step), 1)
        names = _names(group, columns, array.shape[2:])
        grid = grids.setdefault(names, np.full((count, len(step), len(names)), np.nan))
        first = {"case": 0, "past": past - array.shape[1]}.get(group.span, past)
        grid[:, first : first + array.shape[1]] = array.reshape(*array.shape[:2], -1)
    for names, grid in grids.items():
        table += zip(names, grid.reshape(-1, len(names)).T, strict=True)
    name, uses = Counter(key(name) for name, _ in table).most_common(1)[0]
    if uses > 1:
        raise InputError(f"The table would have two columns named {name!r}. Rename one, or write .npz.")
    return dict(table)


def from_table(table: DataTable, columns: Columns) -> Arrays:
    """The arrays of a table. A plan that lost a row is left out. Without a step column, a row is a case."""
    table = case_rows(table)
    label = signals.first_present(table, ["case", columns.run])
    if label is None and columns.step in table:
        labels, index = np.array(["0"]), np.zeros(len(table), int)
    else:
        labels, index = signals.group(table, label) if label else (table.lines, np.arange(len(table)))
    step = _whole(table, columns.step) if columns.step in table else np.zeros(len(table), int)
    signals.refuse_repeats(table, index, step, labels, "case")

    found = {(g.prefix, g.role): None for g in GROUPS}
    cells = {
        (prefix, role): signals.read_block(table, columns, role, prefix, step < 0) for prefix, role in found
    }
    values = {group: v for group in GROUPS if (v := cells[group.prefix, group.role]) is not None}
    past, steps = max(-step.min(), 0), _count_steps(table, columns, step, values)
    width = sum(array[0].size for array in values.values())
    check_size(table.path, 8 * len(labels) * (int(past) + int(steps) + 1) * width)

    arrays = _case_columns(table, columns, labels, index) | ({"case": labels} if label else {})
    for group, rows in values.items():
        if group.span == "case":
            array = _per_case(table, rows, labels, index, f"{group.prefix}...")
        else:
            grid = np.full((len(labels), past + steps + 1, *rows.shape[1:]), np.nan)
            grid[index, past + step] = rows
            array = grid[
                :, {"past": slice(past), "steps": slice(past, -1), "frames": slice(past, None)}[group.span]
            ]
        if array.size and (group.span != "past" or not np.isnan(array).all()):
            if group.array in arrays:
                raise InputError(f"{table.path} has both `target_` and `track_` columns. Keep one kind.")
            arrays[group.array] = array
    for measured, initial in MEASURED.items():
        _join_first_frame(arrays, measured, initial)
    if "initial" not in arrays:
        names = list(columns.state) or ["state_0", "state_1"]
        raise InputError(
            f"{table.path} has no columns for the first state, such as {names}; it starts with "
            f"{table.names[:10]}. Rename them, or name them under [table] in the task file."
        )
    if "steps" not in table:
        return arrays
    whole = np.bincount(index) == past + steps + 1
    if not whole.any():
        raise InputError(
            f"No plan in {table.path} has all its rows, steps {-past} to {steps}. Restore them, and leave "
            "a state empty where it was not measured."
        )
    return {name: array[whole] for name, array in arrays.items()}


def _fits(group: ColumnGroup, arrays: Arrays) -> bool:
    """Whether a target is what the group holds: a whole run has one axis more than a state."""
    if not group.array.startswith("target"):
        return True
    state_axes = arrays["initial"].ndim if group.role == "state" else 2
    return (arrays[group.array].ndim > state_axes) == (group.span == "frames")


def _names(group: ColumnGroup, columns: Columns, shape: tuple[int, ...]) -> tuple[str, ...]:
    names = columns.names(group.role)
    if names and shape != (len(names),):
        raise InputError(
            f"[table] names {len(names)} {group.role} columns, and one step of `{group.array}` has shape "
            f"{shape}. Correct the names, or write .npz."
        )
    return tuple(group.prefix + name for name in names or signals.numbered(group.role, shape))


def _whole(table: DataTable, name: str) -> np.ndarray:
    values = table.numbers(name)
    table.refuse((values != values.round()) | (np.abs(values) > 2**31), name, "is not a count of steps")
    return values.astype(int)


def _count_steps(
    table: DataTable, columns: Columns, step: np.ndarray, values: dict[ColumnGroup, np.ndarray]
) -> int:
    """As the plans state it; else up to the last state or target, or through the last control or forecast."""
    if "steps" in table:
        steps = _whole(table, "steps").max()
        table.refuse(step > steps, columns.step, f"lies past the plan's {steps} steps", "Remove the row.")
        return max(steps, 0)
    last = max(step.max(), 0)
    spans = {group.span for group, rows in values.items() if not np.isnan(rows[step == last]).all()}
    return last + ("steps" in spans and (last == 0 or "frames" not in spans))


def _per_case(
    table: DataTable, rows: np.ndarray, labels: np.ndarray, index: np.ndarray, name: str
) -> np.ndarray:
    """The one value that the rows of each case give. Any of them may leave it empty."""
    given = rows != "" if rows.dtype == object else ~np.isnan(rows)
    values = np.full((len(labels), *rows.shape[1:]), "" if rows.dtype == object else np.nan, rows.dtype)
    row, *column = (axis[::-1] for axis in given.nonzero())
    values[index[row], *column] = rows[row, *column]
    differ = (given & (rows != values[index])).reshape(len(rows), -1).any(1)
    if differ.any():
        hint = " A target for every step goes in `track_...` columns." if name.startswith("target_") else ""
        raise InputError(
            f"{table.place(differ.argmax())}: `{name}` differs from an earlier row of case "
            f"{str(labels[index[differ.argmax()]])!r}. Give it one value for the whole case.{hint}"
        )
    return values


def _case_columns(table: DataTable, columns: Columns, labels: np.ndarray, index: np.ndarray) -> Arrays:
    """The verdict on each case, and any further numbers that stay the same over a case's rows."""
    arrays = {}
    for name in ("reason", "plan_id"):
        if name in table:
            arrays[name] = _per_case(table, table.text(name), labels, index, name).astype(str)
    for name in (name for name in FLAGS if name in table):
        truth = np.array([TRUTH.get(cell.lower(), np.nan) for cell in table.text(name)], float)
        table.refuse(np.isnan(truth), name, "is neither true nor false")
        arrays[name] = _per_case(table, truth, labels, index, name).astype(bool)
    taken = {"", "case", "steps", columns.run, columns.step, *arrays}
    taken |= {group.prefix + name for group in GROUPS for name in (group.role, *columns.names(group.role))}
    others = set(map(key, table.names)) - set(map(key, taken))
    for base in sorted({re.sub(r"(_[0-9]+)+$", "", name) for name in others} - set(map(key, taken))):
        with suppress(InputError):  # a column of the user's own, such as remarks
            rows = signals.read_numbered(table, base)
            if rows is not None and base not in {group.array for group in GROUPS}:
                arrays[base] = _per_case(table, rows, labels, index, base)
    return arrays


def _join_first_frame(arrays: Arrays, measured: str, initial: str) -> None:
    """The first state may stand in either place. Measured columns with nothing after step 0 are no replay."""
    if measured not in arrays:
        return
    frames = arrays[measured]
    arrays.setdefault(initial, frames[:, 0].copy())
    if arrays[initial].shape != frames[:, 0].shape:
        raise InputError(f"The `{measured}` and `initial_{measured}` columns differ in number. Restore them.")
    empty = np.asarray(np.isnan(frames).reshape(*frames.shape[:2], -1).all(-1))
    ran = ~empty[:, 1:].all(1)
    frames[ran & empty[:, 0], 0] = arrays[initial][ran & empty[:, 0]]
    if not ran.any():
        del arrays[measured]
