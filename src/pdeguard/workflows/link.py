"""A Gymnasium environment as a plant: where its readings are, and which actions stand for which controls."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, TypedDict

import numpy as np

from pdeguard.control.planner import Planner
from pdeguard.errors import InputError, unknown
from pdeguard.io.arrays import Arrays, as_array

Array = np.ndarray
Pick = str | list[str] | Callable[[Any, dict[str, Any]], Any]
READ = ("state", "output", "disturbance", "target")


class Wiring(TypedDict, total=False):
    """Where an environment keeps each signal.

    Each is a key of a `Dict` observation or of `info`, a list of keys whose values are joined, or a function
    `(observation, info)`.

    Attributes:
        state: The readings. By default the observation.
        output: Further measured quantities that the task names.
        disturbance: A measured input, as it will be over the next step.
        target: It is read at each step. An array instead is a fixed target, or a run of them from the start.
        case: Further arrays of a `Controller`'s case, such as `current_control`; or a dictionary of them.
    """

    state: Pick
    output: Pick
    disturbance: Pick
    target: Any
    case: Pick | Mapping[str, Any]


class Link:
    """The control is the action's value: a `Box` as it is, and discrete actions by their numbers."""

    def __init__(
        self, env: Any, wiring: Mapping[str, Any] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        if find_spec("gymnasium") is None:
            raise InputError("Environments need Gymnasium. Run: pip install 'pdeguard[gym]'")
        import gymnasium
        from gymnasium import spaces

        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"Give one Gymnasium environment, as `gymnasium.make` returns it, not a {type(env).__name__}."
            )
        self.env, self.options = env, options
        self.wiring = {name: pick for name, pick in (wiring or {}).items() if pick is not None}
        for name in self.wiring.keys() - Wiring.__annotations__.keys():
            raise unknown("argument", name, Wiring.__annotations__)
        if "state" not in self.wiring and not isinstance(seen := env.observation_space, spaces.Box):
            keys = f"keys from {list(seen)}" if isinstance(seen, spaces.Dict) else "a key of `info`"
            raise InputError(
                f"The observation is a {type(seen).__name__}, not a Box of readings. Say where they are, "
                f"with `state=` and {keys}, or a function of the observation and `info`."
            )

        self.space = space = env.action_space
        if isinstance(space, spaces.Box):
            low, high = space.low, space.high
        elif isinstance(space, spaces.Discrete):
            low, high = space.start, space.start + space.n - 1
        elif isinstance(space, spaces.MultiDiscrete):
            low, high = space.start, space.start + space.nvec - 1
        elif isinstance(space, spaces.MultiBinary):
            low, high = np.zeros(space.shape), np.ones(space.shape)
        else:
            raise InputError(
                f"The actions are a {type(space).__name__}. Make them a Box or discrete, with "
                "`gymnasium.wrappers.TransformAction`."
            )
        self.low, self.high = (np.array(end, float, ndmin=1) for end in (low, high))
        self.whole = np.dtype(space.dtype).kind != "f"

    def steps(self, steps: int | None) -> int:
        """The steps of an episode: those asked for, or else the environment's own time limit."""
        limit = (self.env.spec.max_episode_steps or 0) if self.env.spec else 0
        if steps is None and not limit:
            raise InputError("This environment states no time limit. Give `steps` for each episode.")
        if steps is not None and limit and steps > limit:
            raise InputError(
                f"The environment ends each episode after {limit} steps, so none would reach {steps}. Ask "
                "for fewer, or make it with a larger `max_episode_steps`."
            )
        return limit if steps is None else steps

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=self.options)

    def action(self, control: Any) -> Any:
        """The nearest action in the environment's space."""
        try:
            values = np.array(as_array(control), float).reshape(self.low.shape)
        except (TypeError, ValueError):
            values = np.array(np.nan)
        if not np.isfinite(values).all():
            raise InputError(f"The policy gave {control!r:.60}, and an action is from {self.space}.")
        values = (values.round() if self.whole else values).clip(self.low, self.high)
        action = values.astype(self.space.dtype).reshape(self.space.shape)
        return action if hasattr(self.space, "low") else action[()]

    def control(self, action: Any) -> Array:
        return np.array(action, float).reshape(self.low.shape)

    def proposal(self, planner: Planner, action: Any) -> Any:
        """An action in the shape of the planner's control. One that is no action is NaN, which it refuses."""
        shape = planner.model.plant.layout.control
        try:
            return np.array(as_array(action), float).reshape(shape)
        except (TypeError, ValueError):
            return np.full(shape, np.nan)

    def signals(self, observation: Any, info: dict[str, Any]) -> Arrays:
        """The state and whatever else is read at each step. Copies, since an environment may reuse arrays."""
        picked = {
            name: _pick(self.wiring[name], name, observation, info)
            for name in READ
            if name in self.wiring and (name != "target" or _is_pick(self.wiring[name]))
        }
        signals = {}
        for name, value in ({"state": observation} | picked).items():
            try:
                signals[name] = np.array(as_array(value), float, ndmin=1)
            except (TypeError, ValueError):
                raise InputError(f"`{name}` is {value!r:.60}, and must be an array of numbers.") from None
        return signals

    def case(self, planner: Planner, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        """What a controller starts from, if this is the plant that its planner was trained on."""
        self._check_actions(planner)
        signals, layout = self.signals(observation, info), planner.model.plant.layout
        for role in ("state", "output", "disturbance"):
            if layout.size(role) and role not in signals:
                raise InputError(f"The planner's logs have `{role}`. Say where it is, with `{role}=`.")
            if role in signals and (shape := signals[role].shape) != (wanted := getattr(layout, role)):
                if not signals[role].size == layout.size(role) == 1:
                    raise InputError(
                        f"`{role}` has shape {shape} here, and had {wanted} in the planner's logs. Read it "
                        "as it was logged."
                    )
                signals[role] = signals[role].reshape(wanted)
        more = self.wiring.get("case", {})
        more = _pick(more, "case", observation, info) if _is_pick(more) else more
        if not isinstance(more, Mapping):
            raise InputError(f"`case` must be a dictionary of arrays, not a {type(more).__name__}.")
        fixed = {"target": self.wiring["target"]} if "target" in self.wiring else {}
        names = {"state": "initial", "output": "initial_output"}
        return {**more, **fixed} | {names.get(name, name): value for name, value in signals.items()}

    def _check_actions(self, planner: Planner) -> None:
        actuators, shape = planner.model.actuators, planner.model.plant.layout.control
        if len(actuators.low) != self.low.size:
            raise InputError(
                f"The planner's control has shape {shape}, and the actions are from {self.space}."
            )
        low, high, increment = (x.cpu().numpy() for x in (actuators.low, actuators.high, actuators.increment))
        rounding = 1e-6 * (np.abs(low) + np.abs(high))
        for i in np.flatnonzero((low < self.low.ravel() - rounding) | (high > self.high.ravel() + rounding)):
            raise InputError(
                f"The planner moves actuator {i} from {low[i]:g} to {high[i]:g}, and the environment takes "
                f"{self.low.flat[i]:g} to {self.high.flat[i]:g}. Use the wrappers that it was logged with, "
                "such as `RescaleAction`, or narrow [control] in the task."
            )
        if self.whole and (((increment == 0) & (high > low)) | (increment % 1 != 0) | (low % 1 != 0)).any():
            raise InputError(
                "The actions are whole numbers, and the planner's controls are not. State [control] "
                "increment = 1 in the task."
            )


def _is_pick(value: Any) -> bool:
    keys = value if isinstance(value, list | tuple) and value else [value]
    return callable(value) or all(isinstance(key, str) for key in keys)


def _pick(pick: Any, name: str, observation: Any, info: dict[str, Any]) -> Any:
    if callable(pick):
        return pick(observation, info)
    if not _is_pick(pick):
        raise InputError(f"`{name}` must be a key, a list of keys, or a function, not {pick!r:.40}.")
    if not isinstance(pick, str):
        return np.concatenate([np.ravel(as_array(_pick(key, name, observation, info))) for key in pick])
    found = {**info, **(observation if isinstance(observation, Mapping) else {})}
    if pick not in found:
        raise unknown(f"key for `{name}`, in the observation or `info`:", pick, map(str, found))
    return found[pick]
