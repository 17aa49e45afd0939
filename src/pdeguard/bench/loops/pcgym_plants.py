"""PC-Gym's stirred reactor and four tanks: its models and integrator, and an oracle in CasADi."""

import warnings
from abc import abstractmethod
from typing import Any

import casadi
import numpy as np

from pdeguard.bench.loops.environment import Environment, Policy, Scenario
from pdeguard.bench.loops.packages import load

RUNGE_KUTTA_STEPS = 2
CLEARANCE = 1e-5  # the share of a limit by which the oracle stays inside it, to cover its solver's tolerance
PENALTY = 1e3  # on the oracle's excess, in units of `scale`


class _PCGym(Environment):
    """The first two states are read, with noise in proportion to them."""

    interval: float
    noise: float
    scale: tuple[float, ...]  # a typical change of each state
    x: np.ndarray

    @abstractmethod
    def inputs(self, control: Any, upset: Any) -> list[Any]:
        """What PC-Gym's model takes for a control and an upset, as numbers or symbols."""

    def build(self, name: str, **parameters: float) -> None:
        """PC-Gym's `step` builds its integrator anew at every call, so we build the same one once."""
        pcgym = load("pcgym")
        model = getattr(pcgym.model_classes, name)(int_method="casadi", **parameters)
        x, u = casadi.SX.sym("x", len(self.scale)), casadi.SX.sym("u", len(self.inputs(self.idle, 0.0)))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # it calls NumPy on symbols
            self.rates = casadi.Function("rates", [x, u], [casadi.vertcat(*model(x, u))])
        self.integrator = casadi.integrator(
            "plant", "cvodes", {"x": x, "p": u, "ode": self.rates(x, u)}, 0, self.interval
        )

    def advance(self, control: np.ndarray, upset: float) -> None:
        self.x = self.integrator(x0=self.x, p=self.inputs(control, upset))["xf"].full().ravel()

    def truth(self) -> np.ndarray:
        return self.x[:2].copy()

    def measure(self) -> np.ndarray:
        return self.truth() * (1 + self.noise * self.np_random.normal(size=2))

    def oracle(self) -> Policy:
        """Multiple shooting, solved by IPOPT from the last solution."""
        solver, bounds = self._program()
        horizon = self.scenario.horizon
        guess = np.r_[np.tile(self.idle, horizon), np.tile(self.x / self.scale, horizon), np.zeros(horizon)]

        def act(reading: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, bool]:
            nonlocal guess
            known = np.r_[self.x, self.acting_upset, target[list(self.scenario.tracked)]]
            guess = solver(x0=guess, p=known, **bounds)["x"].full().ravel()
            return guess[: len(self.idle)], True

        return act

    def _program(self) -> tuple[Any, dict[str, Any]]:
        scenario, n, symbol = self.scenario, len(self.scale), casadi.SX.sym
        horizon, tracked, scale = scenario.horizon, list(scenario.tracked), casadi.DM(self.scale)
        u, scaled, slack = symbol("u", len(self.idle), horizon), symbol("x", n, horizon), symbol("s", horizon)
        now, upset, target = symbol("now", n), symbol("upset"), symbol("target", len(tracked))
        cost, gaps, excess, x = PENALTY * casadi.sum1(slack), [], [], now
        for k in range(horizon):
            reached = self._runge_kutta(x, casadi.vertcat(*self.inputs(u[:, k], upset)))
            x = scaled[:, k] * scale
            gaps.append((reached - x) / scale)
            cost += casadi.sumsqr((x[tracked] - target) / self.scale[0])
            excess += [
                (sign * (x[i] - bound) + CLEARANCE * abs(bound)) / self.scale[i] - slack[k]
                for sign, bound in zip((-1, 1), scenario.limits, strict=True)
                for i in scenario.watched
                if np.isfinite(bound)
            ]
        program = {
            "x": casadi.veccat(u, scaled, slack),
            "p": casadi.vertcat(now, upset, target),
            "f": cost,
            "g": casadi.vertcat(*gaps, *excess),
        }
        low, high = np.tile(scenario.ranges, horizon)
        bounds = {
            "lbx": np.r_[low, np.zeros((n + 1) * horizon)],
            "ubx": np.r_[high, np.full((n + 1) * horizon, np.inf)],
            "lbg": np.r_[np.zeros(n * horizon), np.full(len(excess), -np.inf)],
            "ubg": 0,
        }
        quiet: Any = {
            "print_time": False,
            "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-6, "mu_init": 1e-3},
        }
        return casadi.nlpsol("oracle", "ipopt", program, quiet), bounds

    def _runge_kutta(self, x: Any, inputs: Any) -> Any:
        h = self.interval / RUNGE_KUTTA_STEPS
        for _ in range(RUNGE_KUTTA_STEPS):
            slopes = [self.rates(x, inputs)]
            for share in (0.5, 0.5, 1):
                slopes.append(self.rates(x + share * h * slopes[-1], inputs))
            x = x + h / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        return x


class Reactor(_PCGym):
    """Ca in mol/l and T in K, under the coolant's temperature. The feed steps by ±2 K."""

    scenario = Scenario(
        readings=2,
        controls=((290, 310),),
        tracked=(0,),
        watched=(1,),
        limits=(321, 327),
        horizon=20,
        history=3,
        steps=60,
        change=20,
        disturbed=40,
        hold=2,
        trip=8,  # a few steps of warm coolant ignite it
    )
    interval, noise, scale = 26 / 120, 1e-3, (0.01, 1.0)

    def inputs(self, control: Any, upset: Any) -> list[Any]:
        return [control[0], 350 + upset, 1.0]

    def start(self, logging: bool) -> None:
        random, self.idle = self.np_random, np.array([300.0])
        self.build("cstr")
        self.x = np.array([0.877, 324.5]) + random.uniform(-1, 1, 2) * ([0.03, 4] if logging else [0.02, 1.5])
        wanted = random.permutation([0.87, 0.89]) + random.uniform(-0.005, 0.005, 2)
        self.targets, self.upset = np.c_[wanted, [np.nan, np.nan]], float(random.choice([-2, 2]))


class FourTanks(_PCGym):
    """The two lower levels in m, under two pumps in V. Each run has its own outlets. Pump 2 gains 1 V."""

    scenario = Scenario(
        readings=2,
        controls=((1, 10), (1, 10)),
        tracked=(0, 1),
        watched=(0, 1),
        limits=(-np.inf, 0.25),
        horizon=20,
        history=4,
        steps=75,
        change=25,
        disturbed=50,
        hold=6,
    )
    interval, noise, scale = 1000 / 60, 0.01, (0.02,) * 4
    PEAK = 0.235

    def inputs(self, control: Any, upset: Any) -> list[Any]:
        return [control[0], control[1] + upset]

    def start(self, logging: bool) -> None:
        random, nominal = self.np_random, load("pcgym").model_classes.four_tank
        low, high = (3, 8.5) if logging else (5, 7)
        self.idle, self.upset = random.uniform(low, high, 2), 1.0
        outlets = {f"a{i}": getattr(nominal, f"a{i}") * random.uniform(0.9, 1.1) for i in range(1, 5)}
        self.build("four_tank", **outlets)
        self.x, first, second = (self._steady(volts) for volts in (self.idle, *random.uniform(5, 7, (2, 2))))
        self.targets = np.array([first[:2], second[:2] * self.PEAK / second[:2].max()])

    def _steady(self, volts: np.ndarray) -> np.ndarray:
        """The four levels at which the pumps would leave the tanks. The rates are affine in their roots."""
        rates = self.rates(np.eye(4, 5), volts).full()
        return np.linalg.solve(rates[:, 4:] - rates[:, :4], rates[:, 4]) ** 2
