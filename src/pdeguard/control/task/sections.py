"""A task as the user states it: what to reach, what to stay within, and what the actuators can do."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from pdeguard.errors import InputError, unknown
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import Columns
from pdeguard.io.toml import read_sections

Numbers = float | list[float]
Sizes = NonNegativeFloat | list[NonNegativeFloat]
Schedule = Numbers | list[list[float]]  # a row for each step, which repeats past its end
Sign = Literal[-1, 0, 1]


class TaskSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _not_a_switch(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("give a number or a name")
        return value


class Function(TaskSection):
    """A Python objective, score or model of the plant.

    Its `name` and `version` are stored, never its code.
    """

    name: str
    version: int | str = 1
    call: Callable[..., Any] | None = Field(default=None, exclude=True)

    def among(self, supplied: Sequence["Function"]) -> "Function":
        """The function of this name and version, with its code."""
        for function in supplied:
            if (function.name, function.version) == (self.name, self.version):
                return function
        raise InputError(
            f"The planner uses the Python function or module {self.name!r}, version {self.version}. "
            "Supply it again: pdeguard.load_planner(folder, functions=[...]), or `dynamics=` for a module."
        )


def named(name: str, version: int | str = 1) -> Callable[[Callable[..., Any]], Function]:
    """Name a differentiable function of a batch of runs for use in a task, or a module for `dynamics=`.

    Arguments:
        name: What a stored planner asks for when it is loaded.
        version: Raise it whenever the function's results change.
    """
    return lambda call: Function(name=name, version=version, call=call)


class Quantity(TaskSection):
    """Some values of a run: `channels` picks along the last axis, and `region` along the first ones."""

    of: Literal["state", "output"] = "state"
    channels: list[int | str] | None = Field(default=None, min_length=1)
    region: list[tuple[int, int]] | None = None
    reduce: Literal["sum", "mean"] | None = None  # over those values, at each step


class Objective(Quantity):
    of: Literal["state", "output", "control"] = "state"  # type: ignore[assignment]
    kind: Literal["final", "track", "raise", "lower", "price", "custom"]
    at: Literal["final", "every"] = "final"
    weights: list[NonNegativeFloat] | None = None
    band: Sizes | None = None  # a distance from the target that costs nothing
    effort: NonNegativeFloat = 0.0
    move: Sizes | None = None  # the weight of a control's squared change
    price: Schedule | None = None  # of a unit of each control
    function: Function | None = None
    target: Literal["final", "track"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.kind == "custom") != (self.function is not None):
            raise ValueError("kind 'custom' and a Python function go together")
        if self.reduce and self.weights:
            raise ValueError("give weights or reduce, not both")
        if self.target and self.kind != "custom":
            raise ValueError("each case brings its own target, so leave it out of the task")
        if self.at == "every" and self.kind not in ("raise", "lower"):
            raise ValueError("'at' is for the kinds 'raise' and 'lower'; to follow a target, use 'track'")
        if self.of == "control" and self.kind not in ("raise", "lower"):
            raise ValueError("only the kinds 'raise' and 'lower' can be of the control")
        if self.band is not None and self.kind not in ("final", "track"):
            raise ValueError("a band lies around a target, so it needs the kind 'final' or 'track'")
        if self.kind == "price" and self.price is None:
            raise ValueError("the kind 'price' needs a price")
        return self

    @property
    def every_step(self) -> bool:
        """Whether it reads all steps, and not the last alone."""
        return self.kind == "track" or self.at == "every" or self.of == "control"

    @property
    def follows(self) -> str | None:
        """The target that a case brings: "final" for a state, "track" for a run, or none."""
        return self.kind if self.kind in ("final", "track") else self.target


class Limit(Quantity):
    min: Schedule | None = None
    max: Schedule | None = None
    at: Literal["every", "final"] = "every"
    name: str | None = None
    score: Function | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give a min, a max or both")
        if self.score and (
            self.channels or self.region or self.reduce or list in (type(self.min), type(self.max))
        ):
            raise ValueError("a Python score takes one min or max, and no channels or region")
        return self


class Ranges(TaskSection):
    min: Numbers | None = None
    max: Numbers | None = None
    rate: Sizes | None = None
    increment: Sizes | None = None
    resolution: Sizes | None = None


class Conserved(TaskSection):
    """Σ weights · state changes at each step by control · w + disturbance · d + constant."""

    weights: float | list[Any]
    control: float | list[Any] = 0.0
    disturbance: float | list[Any] = 0.0
    constant: float = 0.0


class Knowledge(TaskSection):
    """What the user knows of the plant. All lengths are in steps."""

    history: NonNegativeInt = 0  # the past that a case brings; with 0, the logs decide
    horizon: PositiveInt | None = None
    delay: NonNegativeInt | list[NonNegativeInt] | None = None  # each control's dead time
    gain: Sign | list[Sign] | list[list[Sign]] | None = None  # (states, controls); 0 where it is unknown


class Confidence(TaskSection):
    coverage: Annotated[float, Field(gt=0, lt=1)] = 0.99
    on: Literal["plant", "readings"] = "plant"  # what a loop keeps inside the limits, where sensors are noisy


class Task(TaskSection):
    """The sections of a task file, in the units of the logs. Build one with `Task.of`.

    Attributes:
        objective: What a plan minimises.
        safety: The limits that an accepted plan keeps, with a margin.
        prefer: Bands that plans try to keep, with no margin and no refusal.
        control: What each actuator can do.
        margin: How often the margin must hold.
        plant: What is known of the plant, and the steps in a plan.
        budget: A quantity that the plant conserves.
        table: Which column of a table holds what.
    """

    objective: Objective
    safety: list[Limit] = Field(min_length=1)
    prefer: list[Limit] = []
    control: Ranges = Ranges()
    margin: Confidence = Confidence()
    plant: Knowledge = Knowledge()
    budget: Conserved | None = None
    table: Columns | None = None

    @pydantic.field_validator("safety", "prefer", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, Mapping | Limit) else value

    @pydantic.field_validator("prefer")
    @classmethod
    def _no_scores(cls, bands: list[Limit]) -> list[Limit]:
        if any(band.score for band in bands):
            raise ValueError("a Python score belongs in [safety], or in the objective")
        return bands

    def labels(self, role: str, count: int) -> list[str]:
        """A name for each of a role's values: its column's, or its position."""
        names = list(getattr(self.table, role, None) or [])
        return names if len(names) == count else [f"{role} value {i}" for i in range(count)]

    @property
    def horizon(self) -> int | None:
        """The steps in a plan, where the task states them."""
        stated = {self.plant.horizon, self.table.window if self.table else None} - {None}
        if len(stated) > 1:
            raise InputError(f"[plant] horizon and [table] window differ: {stated}. Give one of them.")
        return stated.pop() if stated else None

    @classmethod
    def of(cls, source: "Task | Mapping[str, Any] | PathLike") -> "Task":
        """The task in `source`: a TOML file, or a dictionary with the same sections."""
        if isinstance(source, Task):
            return source
        where = "the task" if isinstance(source, Mapping) else str(source)
        try:
            if not isinstance(source, Mapping):
                source = read_sections(Path(source), words=("kind", "of", "at", "reduce"))
            return cls.model_validate(source)
        except pydantic.ValidationError as error:
            raise _explain(error, where) from None

    def with_functions(self, functions: Sequence[Function]) -> "Task":
        """A stored task with its Python functions supplied again."""

        def filled(section: BaseModel, key: str) -> BaseModel:
            stored = getattr(section, key)
            return section if stored is None else section.model_copy(update={key: stored.among(functions)})

        safety = [filled(limit, "score") for limit in self.safety]
        return self.model_copy(update={"objective": filled(self.objective, "function"), "safety": safety})


SECTIONS: dict[str, type[BaseModel]] = {
    "objective": Objective,
    "safety": Limit,
    "prefer": Limit,
    "control": Ranges,
    "margin": Confidence,
    "plant": Knowledge,
    "budget": Conserved,
    "table": Columns,
}


def _explain(error: pydantic.ValidationError, where: str) -> InputError:
    """The first fault in plain words. A mistyped key comes first, since it also leaves one missing."""
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    section, *keys = [part for part in fault["loc"] if isinstance(part, str)]
    if fault["type"] == "extra_forbidden":
        if keys:
            return unknown(f"key in [{section}] of {where}:", keys[-1], SECTIONS[section].model_fields)
        return unknown(f"section in {where}:", section, SECTIONS)
    place = f"[{section}] {keys[0]}" if keys else f"[{section}]"
    if fault["type"] == "missing" and len(keys) < 2:
        return InputError(f"{place} is missing from {where}. Add it.")
    given = f", not {fault['input']!r:.60}" if keys else ""
    return InputError(f"In {where}, {place}: {fault['msg'].removeprefix('Value error, ')}{given}.")
