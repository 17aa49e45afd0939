"""The guard as a Gymnasium wrapper. Importing this module needs Gymnasium."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from pdeguard.control.controller import Controller
from pdeguard.control.planner import Planner
from pdeguard.workflows.episodes import aimed
from pdeguard.workflows.link import Link


class Guard(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """See `pdeguard.guard`. `controller` is the present episode's."""

    def __init__(
        self, env: gymnasium.Env, planner: Planner, wiring: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, planner=planner, wiring=wiring, settings=settings, _disable_deepcopy=True
        )
        gymnasium.Wrapper.__init__(self, env)
        self._planner, self._settings, self._link = planner, settings, Link(env, wiring)
        self.controller: Controller | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.controller = None
        observation, info = self.env.reset(seed=seed, options=options)
        case = aimed(self._planner, self._link.case(self._planner, observation, info))
        self.controller = Controller(self._planner, case, **self._settings)
        self._signals = self._link.signals(observation, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self.controller is None:
            raise gymnasium.error.ResetNeeded("Call `reset` before the first `step`.")
        link, proposed = self._link, self._link.proposal(self._planner, action)
        decision = self.controller.step(**self._signals, proposed=proposed)
        observation, reward, terminated, truncated, info = self.env.step(link.action(decision.best_effort))
        self._signals = link.signals(observation, info)
        verdict = {
            "applied": link.action(decision.best_effort),
            "changed": not np.array_equal(proposed, decision.best_effort),
            "accepted": decision.accepted,
            "reason": decision.reason,
            "note": decision.note,
            "margin": decision.margin,
            "slack": decision.slack,
        }
        return observation, reward, terminated, truncated, {**info, "guard": verdict}
