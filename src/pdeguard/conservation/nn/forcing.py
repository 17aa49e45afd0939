"""The arguments of a step other than its state, and how they reach the model and the laws' functions."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from pdeguard.errors import InputError

_Parameter = inspect.Parameter


class Forcing(NamedTuple):
    named: dict[str, Any]  # by keyword, or by the name of the model's parameter
    positional: tuple = ()


class Signature:
    """The parameters of a function after its first few, read once so that a traced call need not."""

    def __init__(self, function: Callable, leading: int) -> None:
        try:
            found = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        except (TypeError, ValueError):  # written in C, or scripted
            found = inspect.signature(lambda *args, **kwargs: None)
        kinds = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
        ordered = [p for p in found.parameters.values() if p.kind in kinds]
        rest = ordered[leading:] + [p for p in found.parameters.values() if p.kind == p.KEYWORD_ONLY]
        self.ordered = [p.name for p in ordered]
        self.names = [p.name for p in rest]
        self.required = [p.name for p in rest if p.default is p.empty]
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in found.parameters.values())
        self.takes_many = any(p.kind == p.VAR_POSITIONAL for p in found.parameters.values())
        self.leading = leading

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names


class Reader(nn.Module):
    """A user's function of one or two states, whose further parameters are filled from the forcing.

    They are matched by name or, if they are just as many as the step's positional arguments, in order.
    """

    def __init__(self, function: Callable, name: str, *states: str) -> None:
        super().__init__()
        example = f"`lambda {', '.join(states)}: ...`"
        if not callable(function):
            raise InputError(f"`{name}` must be a function, such as {example}.")
        self.function, self.name, self.signature = function, name, Signature(function, len(states))
        if len(self.signature.ordered) < len(states) and not self.signature.takes_many:
            raise InputError(f"`{name}` takes too few arguments. Write it as {example}.")

    def forward(self, forcing: Forcing, *states: Any) -> Any:
        signature = self.signature
        leading = signature.ordered[: signature.leading]
        found = {key: x for key, x in forcing.named.items() if signature.takes(key) and key not in leading}
        missing = [name for name in signature.required if name not in found]
        if missing and len(missing) == len(signature.required) == len(forcing.positional):
            found = {**found, **dict(zip(missing, forcing.positional, strict=True))}
        elif missing:
            raise InputError(
                f"The function for `{self.name}` takes `{missing[0]}`, but the step was given "
                f"{list(forcing.named) or 'no argument'} by name. Call it as `step(state, {missing[0]}=...)`."
            )
        return self.function(*states, **found)
