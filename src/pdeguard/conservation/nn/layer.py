"""A wrapper that makes each step of a torch model obey its laws."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pdeguard.conservation import Law
from pdeguard.conservation.arrays import Array, require
from pdeguard.conservation.buffers import KeepsPrecision
from pdeguard.conservation.error_model import ErrorModel
from pdeguard.errors import InputError

from .atmosphere import Atmosphere
from .channels import OnChannels
from .failures import count, refuse
from .forcing import Forcing, Reader, Signature
from .groups import Prior
from .state import Fields, State, cast, precision, tensors_of
from .sweeps import meet_together
from .terms import StepLaw
from .total import Total

__all__ = ["Conserving"]

HALVES = (torch.float16, torch.bfloat16)
STATE, TARGET = ("state", "x"), "y"  # keywords; neuraloperator's Trainer passes `x` and `y` to any model


class Conserving(KeepsPrecision):
    """`model`, with each output corrected to meet all the laws together. Gradients flow through that.

    A state is a tensor of shape (batch, channel, *grid), or a dictionary of fields of shape (batch, ...).
    The result is float32, or float64 if the input or the output is. A sample whose laws cannot be met is an
    error in `eval()` mode. In `train()` mode it gets a finite best effort, adds one to `infeasible`, and
    gives a warning each time that count has doubled.

    Args:
        model: Maps a state, and any further arguments, to the next state.
        laws: In physical units. Each is a `Total`, an `Atmosphere`, an `OnChannels`, a law that `conserve`
            takes, or a function of `(before, after)` that gives one. The last two are for all the channels.
        mean, std: The physical output is mean + std · output. Their first axis is the channel. For named
            fields, they are dictionaries.
        input_mean, input_std: The same for the model's input, where that differs.
        prior: Where the output is likely to be wrong, in its own units: an `ErrorModel`, or variances shaped
            like `std`. By default the correction is even, or in proportion to the height above a lower bound.
        channel_axis: The axis of the channels in the input and the output, if not 1: −1 where they come last.
        sweeps: The most passes over laws whose functions read the output. A traced step makes all of them:
            by default 4 in float32 and 8 in float64. One is enough if each reads only earlier laws' channels.
    """

    mean: Fields
    std: Fields
    input_mean: Fields
    input_std: Fields
    variance: Fields
    infeasible: Tensor

    def __init__(
        self,
        model: Callable[..., Fields],
        *laws: StepLaw | Atmosphere | Law | Callable[..., Law | Sequence[Law]],
        mean: Array = None,
        std: Array = None,
        input_mean: Array = None,
        input_std: Array = None,
        prior: ErrorModel | Array = None,
        channel_axis: int | None = None,
        sweeps: int | None = None,
    ) -> None:
        super().__init__()
        if not laws or not callable(model):
            raise InputError(
                "Conserving needs a model and one or more laws, as in Conserving(model, Total(area))."
            )
        if sweeps is not None and not (isinstance(sweeps, int) and sweeps >= 1):
            raise InputError(f"`sweeps` must be a whole number from 1 up, but is {sweeps!r}.")
        self.model: Any = model
        self.training = getattr(model, "training", False)
        self.channel_axis, self.sweeps = channel_axis, sweeps
        self.laws: Any = nn.ModuleList(
            law if isinstance(law, StepLaw | Atmosphere) else OnChannels(None, law) for law in laws
        )
        self.errors = prior if isinstance(prior, ErrorModel) else None
        self.constant("variance", prior if self.errors is None else None, "prior")
        self.constant("mean", mean, "mean")
        self.constant("std", std, "std")
        self.constant("input_mean", mean if input_mean is None else input_mean, "input_mean")
        self.constant("input_std", std if input_std is None else input_std, "input_std")
        for name, scales in {"std": self.std, "input_std": self.input_std}.items():
            for scale in tensors_of(scales):
                require(scale > 0, name, "zero or negative", "Use 1 for a constant channel.")
        for variance in tensors_of(self.variance):
            require(variance >= 0, "prior", "negative")
        self.register_buffer("infeasible", torch.zeros((), dtype=torch.int64, device="cpu"), persistent=False)

        self._signature = Signature(model, 0)
        readers = [part.signature for part in self.laws.modules() if isinstance(part, Reader)]
        self._read = [name for signature in readers for name in signature.names]
        self._read += [name for law in self.laws if isinstance(law, Atmosphere) for name in law.names]
        self._reads_input = any(
            law.reads_prediction if isinstance(law, OnChannels) else True for law in self.laws
        )
        self._reads_any = any(signature.takes_any for signature in readers)

    @property
    def totals(self) -> list[Total]:
        """The laws that are a `Total`."""
        return [law for law in self.laws if isinstance(law, Total)]

    def forward(self, *args: Any, **kwargs: Any) -> Fields:
        """Calls the model, and corrects its output.

        The state is the first argument, which may also come as `x=`, `state=` or under the model's own name.
        A model that takes its fields as separate arguments and returns a dictionary has those as its state.
        The other arguments go to the model and to the laws' functions, whichever take them.
        """
        ordered = self._signature.ordered
        names = [name for name in (*ordered[:1], *STATE) if name in kwargs]
        if not args and names and (ordered or self._signature.takes_many):
            args, kwargs = (kwargs[names[0]],), {key: x for key, x in kwargs.items() if key != names[0]}
        passed = {key: x for key, x in kwargs.items() if self._signature.takes(key) or not self._keeps(key)}
        first = next(self.model.parameters(), None) if isinstance(self.model, nn.Module) else None
        if first is not None and first.dtype in HALVES:
            inputs = (cast(args[0], first.dtype), *args[1:]) if args else ()
            output = self.model(*inputs, **(passed if args else cast(passed, first.dtype)))
        else:
            output = self.model(*args, **passed)

        named = {**dict(zip(ordered, args, strict=False)), **kwargs}
        separate = isinstance(output, Mapping) and not (args and isinstance(args[0], Mapping))
        if separate and any(name in output for name in named):
            state = {name: field for name, field in named.items() if name in output}
        elif args or named:
            state = args[0] if args else named[(names or list(named))[0]]
        else:
            raise InputError("The step needs a state, as in `step(state)`.")
        return self._correct(state, output, None, Forcing(named, args[1:]))

    def correct(self, state: Fields, output: Fields, variance: Fields = None, **forcing: Any) -> Fields:
        """Corrects an `output` that was predicted from `state`.

        Args:
            state, output: The model's input and output, in its own units.
            variance: A predicted variance of the output, which replaces the prior.
            forcing: The further arguments of the laws' functions.
        """
        return self._correct(state, output, variance, Forcing(forcing))

    def save_checkpoint(self, save_folder: str | PathLike, save_name: str) -> None:
        """Saves the state dict where neuraloperator's `Trainer`, which calls this, looks when it resumes."""
        Path(save_folder).mkdir(parents=True, exist_ok=True)
        weights = {key: value for key, value in self.state_dict().items() if key != "_metadata"}
        torch.save(weights, Path(save_folder, f"{save_name}_state_dict.pt"))

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop("_metadata", None)  # which neuraloperator's models add, with no prefix
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _keeps(self, name: str) -> bool:
        """Whether an argument that the model does not take is still wanted, and so no slip of the pen."""
        return self._reads_any or name in self._read or name == TARGET

    def _correct(self, state: Fields, output: Fields, variance: Fields, forcing: Forcing) -> Fields:
        axis, dtype = 1 if self.channel_axis is None else self.channel_axis, precision(state, output)
        after = State(output, "output", mean=self.mean, std=self.std, axis=axis, dtype=dtype)
        before = after  # where no law reads the input, that may be anything
        if self._reads_input:
            before = State(state, "input", mean=self.input_mean, std=self.input_std, axis=axis)
        if before.batch != after.batch:
            raise InputError(f"The input has a batch of {before.batch}, but the output has {after.batch}.")
        if self.channel_axis is None and not after.named:
            self._require_channels_first(output.shape)
        if after.device != after.origin:
            named, positional = forcing
            forcing = Forcing(cast(named, after.device), tuple(cast(x, after.device) for x in positional))
        prior = self._prior(after, self.variance if variance is None else variance)
        after, checks = meet_together(list(self.laws), before, after, prior, forcing, self.sweeps)
        if not self.training:
            return refuse(after, checks).result()
        count(self.infeasible, checks)
        return after.result()

    def _prior(self, after: State, variance: Fields) -> Prior:
        if variance is not None or self.errors is None:
            return Prior(after.z, after.spread(variance, "variance"))
        if after.named:
            raise InputError("An ErrorModel is for one tensor. For named fields, `prior` is their variances.")
        axis = after.axis % after.rank
        return Prior(*[part.movedim(axis, 1) for part in self.errors.moments(after.z.movedim(1, axis))])

    def _require_channels_first(self, shape: torch.Size) -> None:
        """Asks, where the shape suggests that the channels come last and no array says where they are."""
        if len(shape) < 3 or any(total.sizes is not None for total in self.totals):
            return
        if not self.totals and all(getattr(law, "channels", None) is None for law in self.laws):
            return
        if any(scale.ndim and scale.shape[0] > 1 for scale in tensors_of(self.mean) + tensors_of(self.std)):
            return
        first, *middle, last = shape[1:]
        cube = bool(middle) and last > 1 and all(size == last for size in middle)
        after_time = len(middle) > 1 and all(4 * last <= size for size in middle)  # (time, y, x, channel)
        if (last < first and not cube) or after_time:
            raise InputError(
                f"An output of shape {tuple(shape)} may have its channels on axis 1 or last, and no law "
                "has an array of weights to tell by. Give Conserving `channel_axis=1` or `channel_axis=-1`."
            )
