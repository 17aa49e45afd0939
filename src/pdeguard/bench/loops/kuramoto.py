"""controlgym's Kuramoto-Sivashinsky equation, on a ring of length 22 with five actuators:

    u_t = −u u_x − u_xx − u_xxxx + Σ_i a_i b_i(x)

The oracle needs it in batches, so it has its own ETDRK4 (Cox and Matthews, 2002), on the same nodes.
"""

import numpy as np

from pdeguard.bench.loops.environment import Environment, Policy, Scenario
from pdeguard.bench.loops.mpc import MPC, Stepwise
from pdeguard.bench.loops.packages import load

NODES, LENGTH, ACTUATORS, INTERVAL = 40, 22.0, 5, 0.5
PLANT_SUBSTEPS, ORACLE_SUBSTEPS = 4, 2
SPIN_UP = 60  # free steps from a small random field, which bring it to the attractor
STARTS = 200  # such fields for the logs, and as many others for the episodes; each is shifted at random
CLEARANCE = 0.02  # by which the oracle stays inside the limits, to cover its linearisation


class KuramotoSivashinsky(Environment):
    """The whole field is read with no noise. The first actuator gains 0.3."""

    scenario = Scenario(
        readings=NODES,
        controls=((-1, 1),) * ACTUATORS,
        tracked=tuple(range(NODES)),
        watched=tuple(range(NODES)),
        limits=(-3, 3),
        horizon=20,
        history=0,
        steps=80,
        change=40,
        disturbed=60,
        effort=0.01,
        degree=2,
        damping=0.1,
    )
    idle, targets, upset = np.zeros(ACTUATORS), np.outer([0, 0.5], np.ones(NODES)), 0.3

    def __init__(self) -> None:
        super().__init__()
        self.plant = load("controlgym").make(
            "kuramoto_sivashinsky",
            n_state=NODES,
            n_action=ACTUATORS,
            n_observation=1,
            domain_length=LENGTH,
            sample_time=INTERVAL,
            integration_time=INTERVAL / PLANT_SUBSTEPS,
        )
        self.model = _Spectral(self.plant.control_sup)
        fields = np.random.default_rng(0).normal(0, 0.5, (2 * STARTS, NODES))
        fields -= fields.mean(1, keepdims=True)
        for _ in range(SPIN_UP):
            fields = self.model.step(fields, self.idle[None])
        self.starts = fields.reshape(2, STARTS, NODES)

    def start(self, logging: bool) -> None:
        field = self.np_random.choice(self.starts[int(logging)])
        self.plant.reset(state=np.roll(field, self.np_random.integers(NODES)))

    def advance(self, control: np.ndarray, upset: float) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # a reckless control may blow the field up
            self.plant.step(_upset(control, upset))

    def truth(self) -> np.ndarray:
        return self.plant.state.copy()  # its `observation` is a step old

    def oracle(self) -> Policy:
        search = MPC(self.scenario, self.idle, CLEARANCE)
        model = Stepwise(lambda z, u: self.model.step(z, _upset(u, self.acting_upset)), lambda z: z)
        return lambda reading, target: (search(model, self.truth(), target), True)


def _upset(control: np.ndarray, size: float) -> np.ndarray:
    return control + size * (np.arange(ACTUATORS) == 0)


class _Spectral:
    def __init__(self, supports: np.ndarray) -> None:
        self.wavenumbers = k = 2 * np.pi * np.fft.rfftfreq(NODES, LENGTH / NODES)
        self.forcing, h = np.fft.rfft(supports.T), INTERVAL / ORACLE_SUBSTEPS
        rate = h * (k**2 - k**4)
        z = rate + np.exp(1j * np.pi * (np.arange(16)[:, None] + 0.5) / 16)  # a contour avoids 0 / 0
        phi1 = np.expm1(z) / z
        phi2 = (phi1 - 1) / z
        phi3 = (phi2 - 0.5) / z
        weights = [np.expm1(z / 2) / z, phi1 - 3 * phi2 + 4 * phi3, 2 * phi2 - 4 * phi3, 4 * phi3 - phi2]
        self.weights, self.half = h * np.mean(weights, 1).real, np.exp(rate / 2)

    def step(self, field: np.ndarray, control: np.ndarray) -> np.ndarray:
        """Fields (count, nodes) after one interval of controls (count, actuators)."""
        (middle, first, inner, last), half = self.weights, self.half
        v, forcing, advection = np.fft.rfft(field), control @ self.forcing, -0.75j * self.wavenumbers

        def nonlinear(v: np.ndarray) -> np.ndarray:  # on 3/2 as many nodes, against aliasing
            return advection * np.fft.rfft(np.fft.irfft(v, 3 * NODES // 2) ** 2)[:, : v.shape[1]] + forcing

        for _ in range(ORACLE_SUBSTEPS):
            at_v = nonlinear(v)
            at_a = nonlinear(a := half * v + middle * at_v)
            at_b = nonlinear(half * v + middle * at_a)
            at_c = nonlinear(half * a + middle * (2 * at_b - at_v))
            v = half**2 * v + first * at_v + inner * (at_a + at_b) + last * at_c
        return np.fft.irfft(v)
