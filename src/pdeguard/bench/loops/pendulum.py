"""Gymnasium's Pendulum-v1, which must be swung up with too little torque to lift it."""

import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

from pdeguard.bench.loops.environment import Environment, Policy, Scenario
from pdeguard.bench.loops.mpc import MPC, Stepwise

WEIGHTS = np.array([1, 1, 0.02])


class Pendulum(Environment):
    """cos θ, sin θ and the speed in rad/s, with no noise and no upset."""

    scenario = Scenario(
        readings=3,
        controls=((-2, 2),),
        tracked=(0, 1, 2),
        watched=(2,),
        limits=(-7, 7),
        horizon=30,
        history=0,
        steps=100,
        change=100,
        disturbed=100,
        weights=tuple((WEIGHTS / WEIGHTS.mean()).tolist()),
        effort=0.001,
        degree=3,
        local=False,
        hold=6,
    )
    idle, targets, upset = np.zeros(1), np.array([[1.0, 0, 0]] * 2), 0.0

    def __init__(self) -> None:
        super().__init__()
        self.plant = PendulumEnv()

    def start(self, logging: bool) -> None:
        self.reading = self.plant.reset(seed=int(self.np_random.integers(2**31)))[0]

    def advance(self, control: np.ndarray, upset: float) -> None:
        self.reading = self.plant.step(control)[0]

    def truth(self) -> np.ndarray:
        return self.reading.astype(float)

    def true_step(self, z: np.ndarray, control: np.ndarray) -> np.ndarray:
        """Gymnasium's step for a batch of readings (count, 3) and torques (count, 1)."""
        plant, (cosine, sine, speed) = self.plant, z.T
        acceleration = 1.5 * plant.g / plant.l * sine + 3 / (plant.m * plant.l**2) * control[:, 0]
        speed = (speed + plant.dt * acceleration).clip(-plant.max_speed, plant.max_speed)
        angle = np.arctan2(sine, cosine) + plant.dt * speed
        return np.array([np.cos(angle), np.sin(angle), speed]).T

    def oracle(self) -> Policy:
        search, model = MPC(self.scenario, self.idle), Stepwise(self.true_step, lambda z: z)
        return lambda reading, target: (search(model, self.truth(), target), True)
