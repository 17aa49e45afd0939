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
from pdeguard.io.tables.table import Table


class Block(NamedTuple):
    """Where an array lies in the table: its columns are `prefix` and the names of `role`."""

    array: str
    prefix: str
    role: str
    span: Literal["case", "frames", "steps", "past"]  # no step axis; 0 to steps; 0 to steps - 1; before 0


BLOCKS = (
    Block("control", "", "control", "steps"),
    Block("disturbance", "", "disturbance", "steps"),
    Block("state", "", "state", "frames"),
    Block("output", "", "output", "frames"),
    *(Block(f"history_{role}", "", role, "past") for role in ROLES),
    *(
        Block(f"{kind}_{role}", f"{kind}_", role, "frames")
        for kind in ("predicted", "lower", "upper")
        for role in ("state", "output")
    ),
    Block("best_effort", "best_effort_", "control", "steps"),
    Block("initial", "initial_", "state", "case"),
    Block("initial_output", "initial_", "output", "case"),
    Block("current_control", "current_", "control", "case"),
    Block("target", "target_", "state", "case"),
    Block("target", "track_", "state", "frames"),
    Block("target_output", "target_", "output", "case"),
    Block("target_output", "track_", "output", "frames"),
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
    blocks = [block for block in BLOCKS if block.array in arrays and _fits(block, arrays)]
    lengths = [(block.span, arrays[block.array].shape[1]) for block in blocks if block.span != "case"]
    past = max((length for span, length in lengths if span == "past"), default=0)
    steps = max((length - (span == "frames") for span, length in lengths if span != "past"), default=0)
    step = np.arange(-past, steps + 1)

    table = [
        ("case" if arrays.keys() & {"initial", "predicted_state"} else columns.run, labels.repeat(len(step)))
    ]
    table.append((columns.step, np.tile(step, count)))
    if "plan_id" in arrays:
        table.append(("steps", np.full(count * len(step), steps)))
        for block in BLOCKS:
            if block.array in MEASURED.keys() - arrays.keys() and MEASURED[block.array] in arrays:
                arrays[block.array] = np.full_like(arrays[MEASURED[block.array]][:, None], np.nan, float)
                blocks = sorted([*blocks, block], key=BLOCKS.index)
    for name, array in arrays.items():
        if name not in {block.array for block in BLOCKS}:
            flat = array.reshape(count, -1).repeat(len(step), 0)
            table += zip(signals.numbered(name, array.shape[1:]), flat.T, strict=True)

    grids: dict[tuple[str, ...], np.ndarray] = {}
    for block in blocks:
        array = arrays[block.array]
        if block.span == "case":
            array = array[:, None].repeat(len(step), 1)
        names = _names(block, columns, array.shape[2:])
        grid = grids.setdefault(names, np.full((count, len(step), len(names)), np.nan))
        first = {"case": 0, "past": past - array.shape[1]}.get(block.span, past)
        grid[:, first : first + array.shape[1]] = array.reshape(*array.shape[:2], -1)
    for names, grid in grids.items():
        table += zip(names, grid.reshape(-1, len(names)).T, strict=True)
    name, uses = Counter(key(name) for name, _ in table).most_common(1)[0]
    if uses > 1:
        raise InputError(f"The table would have two columns named {name!r}. Rename one, or write .npz.")
    return dict(table)


def from_table(table: Table, columns: Columns) -> Arrays:
    """The arrays of a table. A plan that lost a row is left out. Without a step column, a row is a case."""
    table = case_rows(table)
    label = signals.first_present(table, ["case", columns.run])
    if label is None and columns.step in table:
        labels, index = np.array(["0"]), np.zeros(len(table), int)
    else:
        labels, index = signals.group(table, label) if label else (table.lines, np.arange(len(table)))
    step = _whole(table, columns.step) if columns.step in table else np.zeros(len(table), int)
    signals.refuse_repeats(table, index, step, labels, "case")

    found = {(b.prefix, b.role): None for b in BLOCKS}
    cells = {
        (prefix, role): signals.read_block(table, columns, role, prefix, step < 0) for prefix, role in found
    }
    values = {block: v for block in BLOCKS if (v := cells[block.prefix, block.role]) is not None}
    past, steps = max(-step.min(), 0), _count_steps(table, columns, step, values)
    width = sum(array[0].size for array in values.values())
    check_size(table.path, 8 * len(labels) * (int(past) + int(steps) + 1) * width)

    arrays = _case_columns(table, columns, labels, index) | ({"case": labels} if label else {})
    for block, rows in values.items():
        if block.span == "case":
            array = _per_case(table, rows, labels, index, f"{block.prefix}...")
        else:
            grid = np.full((len(labels), past + steps + 1, *rows.shape[1:]), np.nan)
            grid[index, past + step] = rows
            array = grid[
                :, {"past": slice(past), "steps": slice(past, -1), "frames": slice(past, None)}[block.span]
            ]
        if array.size and (block.span != "past" or not np.isnan(array).all()):
            if block.array in arrays:
                raise InputError(f"{table.path} has both `target_` and `track_` columns. Keep one kind.")
            arrays[block.array] = array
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


def _fits(block: Block, arrays: Arrays) -> bool:
    """Whether a target is what the block holds: a whole run has one axis more than a state."""
    if not block.array.startswith("target"):
        return True
    state_axes = arrays["initial"].ndim if block.role == "state" else 2
    return (arrays[block.array].ndim > state_axes) == (block.span == "frames")


def _names(block: Block, columns: Columns, shape: tuple[int, ...]) -> tuple[str, ...]:
    names = columns.names(block.role)
    if names and shape != (len(names),):
        raise InputError(
            f"[table] names {len(names)} {block.role} columns, and one step of `{block.array}` has shape "
            f"{shape}. Correct the names, or write .npz."
        )
    return tuple(block.prefix + name for name in names or signals.numbered(block.role, shape))


def _whole(table: Table, name: str) -> np.ndarray:
    values = table.numbers(name)
    table.refuse((values != values.round()) | (np.abs(values) > 2**31), name, "is not a count of steps")
    return values.astype(int)


def _count_steps(table: Table, columns: Columns, step: np.ndarray, values: dict[Block, np.ndarray]) -> int:
    """As the plans state it; else up to the last state or target, or through the last control or forecast."""
    if "steps" in table:
        steps = _whole(table, "steps").max()
        table.refuse(step > steps, columns.step, f"lies past the plan's {steps} steps", "Remove the row.")
        return max(steps, 0)
    last = max(step.max(), 0)
    spans = {block.span for block, rows in values.items() if not np.isnan(rows[step == last]).all()}
    return last + ("steps" in spans and (last == 0 or "frames" not in spans))


def _per_case(table: Table, rows: np.ndarray, labels: np.ndarray, index: np.ndarray, name: str) -> np.ndarray:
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


def _case_columns(table: Table, columns: Columns, labels: np.ndarray, index: np.ndarray) -> Arrays:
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
    taken |= {block.prefix + name for block in BLOCKS for name in (block.role, *columns.names(block.role))}
    others = set(map(key, table.names)) - set(map(key, taken))
    for base in sorted({re.sub(r"(_[0-9]+)+$", "", name) for name in others} - set(map(key, taken))):
        with suppress(InputError):  # a column of the user's own, such as remarks
            rows = signals.read_numbered(table, base)
            if rows is not None and base not in {block.array for block in BLOCKS}:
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
