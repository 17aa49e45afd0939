"""Jaemin Seo's learned model of the KSTAR tokamak, and the policy that he trained on it.

A step is 0.1 s. The state is (βp, q95, li). The nine actions are the plasma current Ip in MA, three beam
powers in MW, the elongation, the upper and lower triangularity, and the inner and outer midplane radii in m.
"""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdeguard.problems.tokamak.networks import Perceptron, SlidingLSTM, read_layers
from pdeguard.problems.tokamak.weights import BETA, DYNAMICS, POLICY, STEADY

LOW = np.array([0.3, 0, 0, 0, 1.6, 0.15, 0.5, 1.265, 2.14])
HIGH = np.array([0.8, 1.75, 1.75, 1.5, 1.95, 0.5, 0.85, 1.36, 2.3])
FIRST_ACTION = np.array([0.5, 1.5, 1.5, 0.5, 1.7, 0.3, 0.75, 1.32, 2.22])
FIELD, GREENWALD, YEAR = 1.8, 0.33, 2021  # the toroidal field in T, and the density as a share of its limit
STATE_LOW, STATE_HIGH = np.array([0.8, 4.0, 0.80]), np.array([2.1, 7.0, 1.05])  # the policy's scale


def truncated(values: np.ndarray) -> np.ndarray:
    """To three decimals. Doing it twice can lower a value again, so logs hold untruncated actions."""
    return np.trunc(1000 * values) / 1000


def applied(action: np.ndarray) -> np.ndarray:
    """What the plant makes of an action."""
    return truncated(np.clip(action.astype(np.float64), LOW, HIGH))


def _inputs(action: np.ndarray) -> list[Tensor]:
    """What the steady, dynamics and βp networks read of the actions (runs, 9)."""
    ip, pa, pb, pc, kappa, upper, lower, inner, outer = applied(action).T
    major, minor, diverted = (inner + outer) / 2, (outer - inner) / 2, inner > 1.2651
    bt, fg, year, off = np.outer([FIELD, GREENWALD, YEAR, 0], np.ones(len(action)))
    steady = [ip, bt, pa, pb, pc, off, off, off, off, major, minor, kappa, upper, lower, diverted, fg, year]
    dynamics = [ip, bt, fg, kappa, upper, lower, inner, outer, pa, pb, pc, off, diverted, year]
    shape = [ip, bt, major, minor, kappa, upper, lower]
    return [torch.from_numpy(np.array(columns)).T for columns in (steady, dynamics, shape)]


class Kstar:
    """The plant. Its networks carry y = (βn, q95, q0, li), and βp follows from βn and the plasma's shape."""

    def __init__(self, folder: Path) -> None:
        def numbered(name: str) -> list[tuple[dict, dict]]:
            layers = read_layers(folder / name)
            numbers = range(1, len(layers) // 2 + 1)
            return [(layers[f"batch_normalization_{k}"], layers[f"dense_{k}"]) for k in numbers]

        self.steady = Perceptron(
            numbered(STEADY),
            offset=[1.22379703, 5.2361062, 1.64438005, 1.12040048],
            scale=[0.72255576, 1.5622809, 0.96563557, 0.23868018],
        )
        self.beta = Perceptron(numbered(BETA), offset=[1.021588, 187408.512], scale=[0.643390272, 122543.529])
        self.layers = read_layers(folder / DYNAMICS)
        head = [self.layers[f"time_distributed{end}"] for end in ("", "_2", "_3", "_4")]
        self.head = Perceptron(
            [(head[0], head[1]), (head[2], head[3])],
            offset=[1.4361666, 5.275876, 1.534538, 1.1268075],
            scale=[0.7294007, 1.5010427, 0.6472052, 0.2331879],
        )
        steady, _, shape = _inputs(FIRST_ACTION[None])
        self.start = self._state(self.steady(steady), shape)[0].astype(np.float32)

    def run(self, runs: int, steps: int, act: Callable[[int, np.ndarray], np.ndarray]) -> np.ndarray:
        """The states (runs, steps + 1, 3) from the fixed start, under the actions `act(step, state)`."""
        steady, row, shape = _inputs(np.tile(FIRST_ACTION, (runs, 1)))
        y = self.steady(steady)
        window = SlidingLSTM(self.layers, torch.hstack([y, row]))
        states = [self._state(y, shape)]
        for step in range(steps):
            _, row, shape = _inputs(act(step, states[-1]))
            y = self.head(window.push(torch.hstack([y, row])))
            states.append(self._state(y, shape))
        return np.stack(states, axis=1).astype(np.float32)

    def _state(self, y: Tensor, shape: Tensor) -> np.ndarray:
        return torch.hstack([self.beta(torch.hstack([y[:, :1], shape]))[:, :1], y[:, 1::2]]).numpy()


def read_actor(folder: Path) -> list[tuple[Tensor, Tensor]]:
    """The kernel and bias of the policy's three layers."""
    with zipfile.ZipFile(folder / POLICY) as archive:
        stored = np.load(io.BytesIO(archive.read("parameters")), allow_pickle=False)

    def read(layer: str, part: str) -> Tensor:
        return torch.from_numpy(stored[f"model/pi/{layer}/{part}:0"].astype(float))

    return [(read(layer, "kernel"), read(layer, "bias")) for layer in ("fc0", "fc1", "dense")]


class ActorPolicy:
    """The policy during a batch of runs. It sees its last three actions, their results, and a set-point."""

    def __init__(self, actor: list[tuple[Tensor, Tensor]], runs: int) -> None:
        self.actor = actor
        self.action = np.full((runs, len(LOW)), -1.0)  # all that it sees is scaled to [−1, 1]
        self.frames = [np.hstack([self.action, np.zeros((runs, 3))])] * 3

    def act(self, state: np.ndarray, setpoint: np.ndarray) -> np.ndarray:
        """The next action, given the state that the last one produced."""
        state, setpoint = (2 * (u - STATE_LOW) / (STATE_HIGH - STATE_LOW) - 1 for u in (state, setpoint))
        self.frames = [*self.frames[1:], np.hstack([self.action, state])]
        x = torch.from_numpy(np.hstack([*self.frames, setpoint]))
        *hidden, last = self.actor
        for kernel, bias in hidden:
            x = (x @ kernel + bias).relu()
        self.action = np.tanh((x @ last[0] + last[1]).numpy())
        return LOW + (self.action + 1) / 2 * (HIGH - LOW)
