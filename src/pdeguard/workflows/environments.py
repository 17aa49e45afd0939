"""Log a Gymnasium environment, control it, guard it, and certify the loop. Gymnasium loads on first use."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any, Unpack

import numpy as np

from pdeguard.conformal.failure import check_confidence
from pdeguard.control.certify.certificate import Certificate
from pdeguard.control.planner import Planner
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, check_destination, joined, write_arrays
from pdeguard.io.atomic import PathLike, check_page
from pdeguard.progress import announce
from pdeguard.workflows.episodes import Episode, check_count, planner_of, report_episode
from pdeguard.workflows.link import Link, Wiring
from pdeguard.workflows.loop_audit import SUFFIXES, LoopAudit

__all__ = ["certify_loop", "collect_logs", "guard", "run_controller"]

Policy = Callable[[Any], Any]  # from an observation to an action


def collect_logs(
    env: Any,
    episodes: int,
    steps: int | None = None,
    *,
    policy: Policy | None = None,
    hold: float = 4.0,
    seed: int = 0,
    options: dict[str, Any] | None = None,
    **wiring: Unpack[Wiring],
) -> dict[str, Any]:
    """RUNS from an environment, for `train_planner`. Nothing keeps a limit while they are logged.

    Arguments:
        env: A `gymnasium.Env`.
        episodes, steps: How many, and the most steps in each: by default the environment's time limit.
        policy: From an observation to an action. By default each actuator holds a random value for a while.
        hold: The mean steps for which it does.
        seed: For the resets and the random moves.
        options: For each `reset`.
        wiring: `state`, `output` and `disturbance`: each a key of a `Dict` observation or of `info`, a list
            of keys, or a function `(observation, info)`. The state is the observation by default.

    Returns:
        `state` (episodes, steps + 1, ...) and `control` (episodes, steps, ...), in the environment's units,
        and any `output` and `disturbance`. Where episodes differ in length, each is a list of them.
    """
    link = Link(env, wiring, options)
    _check_counts(episodes, steps, seed)
    if not hold >= 1:
        raise InputError(f"`hold` is the mean number of steps between moves, from 1, not {hold}.")
    if policy is None and not np.isfinite(link.high - link.low).all():
        raise InputError(f"Random moves need bounded actions, and these are {link.space}. Give a `policy`.")
    runs = []
    for run in islice(logged_runs(link, link.steps(steps), policy, hold, seed), episodes):
        runs.append(run)
        announce("Logging", len(runs) / episodes)
    gather: Callable[..., Any] = np.array if len({len(run["control"]) for run in runs}) == 1 else list
    return {name: gather([run[name] for run in runs]) for name in runs[0]}


def run_controller(
    env: Any,
    planner: Planner | PathLike,
    episodes: int = 1,
    steps: int | None = None,
    *,
    policy: Policy | None = None,
    report: PathLike | None = None,
    recede: bool = True,
    deadline: float | None = None,
    seed: int = 0,
    options: dict[str, Any] | None = None,
    **wiring: Unpack[Wiring],
) -> Arrays:
    """EPISODES of a `Controller` in an environment. Where it refuses a step, its best effort is applied.

    Arguments:
        env, episodes, steps, options: As for `collect_logs`.
        planner: One that was trained on this environment's logs, or its folder.
        policy: From an observation to an action. If it is given, it acts, and the controller guards it.
        report: An HTML page to write, which shows the episode that came nearest to a limit.
        recede, deadline: As for a `Controller`.
        seed: For the resets and the controller.
        wiring: As for `collect_logs`, and also `target`, which may be an array, and `case`, for any further
            arrays of a controller's case.

    Returns:
        For each episode `state`, `control`, `target`, `accepted`, `margin`, `slack`, `reward` and more,
        with NaN past its `steps`.
    """
    link = Link(env, wiring, options)
    _check_counts(episodes, steps, seed)
    if report is not None:
        check_page(report)
    planner, played = planner_of(planner), []
    settings: dict[str, Any] = {"recede": recede, "deadline": deadline, "seed": seed}
    start = partial(Episode, planner, steps=link.steps(steps), guard=policy is not None, **settings)
    for number in range(episodes):
        episode, reward = _play(link, planner, start, policy, seed_of(seed, 2, number))
        played.append(episode.arrays | {"reward": reward[None]})
        announce("Closing the loop", len(played) / episodes)
    if report is not None:
        report_episode(planner, joined(played), report)
    return joined(played)


def certify_loop(
    env: Any,
    planner: Planner | PathLike,
    episodes: int,
    steps: int | None = None,
    *,
    policy: Policy | None = None,
    guarding: str = "",
    confidence: float = 0.95,
    file: PathLike | None = None,
    report: PathLike | None = None,
    recede: bool = True,
    deadline: float | None = None,
    seed: int = 0,
    options: dict[str, Any] | None = None,
    **wiring: Unpack[Wiring],
) -> Certificate:
    """Bound the chance that an episode passes a limit or ends early, from so many fresh ones.

    The audit is entered in the ledger before they are run, and saved if the planner is given as a folder.
    It chooses the resets' seeds itself, so each audit meets new starts.

    Arguments:
        env, planner, episodes, steps, report, recede, deadline, options, wiring: As for `run_controller`.
        confidence: The chance that the bound holds, between 0 and 1.
        policy, guarding: To certify the guard: the policy that it guards, and a name and version for that.
        file: An `.npz` or HDF5 file in which to keep the EPISODES, with each one's `reset_seed`.
        seed: For the controller.
    """
    link = Link(env, wiring, options)
    _check_counts(episodes, steps, seed)
    check_confidence(confidence)
    if (policy is None) == bool(guarding):
        raise InputError(
            "A guard's certificate holds for one policy. Give both `policy` and its name as `guarding`, or "
            "neither."
        )
    if file is not None:
        check_destination(file, SUFFIXES)
    if report is not None:
        check_page(report)
    audit = LoopAudit(
        planner, episodes, link.steps(steps), guarding=guarding, recede=recede, deadline=deadline, seed=seed
    )
    batch = audit.open(link.case(audit.planner, *link.reset(seed)))  # so that a mistake costs no look
    seeds, rewards = [seed_of(int(batch, 16), 3, number) for number in range(episodes)], []
    for reset_seed in seeds:
        rewards.append(_play(link, audit.planner, audit.start, policy, reset_seed)[1])
        announce("Closing the loop", len(rewards) / episodes)
    arrays = audit.arrays | {"reward": np.array(rewards), "reset_seed": np.array(seeds)}
    if file is not None:
        write_arrays(file, arrays)
    if report is not None:
        report_episode(audit.planner, arrays, report)
    return audit.certify(confidence, source=env.spec.id if env.spec else type(env.unwrapped).__name__)


def guard(
    env: Any,
    planner: Planner | PathLike,
    *,
    recede: bool = True,
    deadline: float | None = None,
    seed: int = 0,
    **wiring: Unpack[Wiring],
) -> Any:
    """A `gymnasium.Wrapper` that applies the nearest action to yours that leaves a safe plan.

    Each step's `info["guard"]` holds the action `applied`, whether yours was `changed`, and the `accepted`,
    `reason`, `note`, `margin` and `slack` of the controller's `Action`.

    Arguments:
        env, planner, recede, deadline, seed, wiring: As for `run_controller`. It needs no target.
    """
    Link(env, wiring)  # which says what is amiss, Gymnasium itself included
    from pdeguard.workflows.guard import Guard

    return Guard(env, planner_of(planner), wiring, {"recede": recede, "deadline": deadline, "seed": seed})


def logged_runs(link: Link, steps: int, policy: Policy | None, hold: float, seed: int) -> Iterator[Arrays]:
    """One episode's logs after another, without end."""
    half = link.whole / 2  # so that rounding gives each setting the same share
    for number in count():
        observation, info = link.reset(seed_of(seed, 0, number))
        moves = random_steps(
            link.low - half, link.high + half, hold, np.random.default_rng([seed, 1, number])
        )
        frames, over = [link.signals(observation, info)], False
        control: list[np.ndarray] = []
        while len(control) < steps and not over:
            action = link.action(next(moves) if policy is None else policy(observation))
            control.append(link.control(action))
            observation, _, terminated, truncated, info = link.env.step(action)
            frames.append(link.signals(observation, info))
            over = terminated or truncated
        run = {"control": np.array(control)}
        for name in (name for name in frames[0] if name != "target"):
            if len(shapes := {frame[name].shape for frame in frames}) > 1:
                raise InputError(f"`{name}` changes its shape within an episode: {sorted(shapes)}. Keep one.")
            run[name] = np.array(
                [frame[name] for frame in (frames[:-1] if name == "disturbance" else frames)]
            )
        yield run


def random_steps(
    low: np.ndarray, high: np.ndarray, hold: float, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Uniform values, of which each is drawn again at each step with the chance 1 / `hold`."""
    control = random.uniform(low, high)
    while True:
        yield control
        control = np.where(random.random(low.shape) * hold < 1, random.uniform(low, high), control)


def seed_of(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _play(
    link: Link,
    planner: Planner,
    start: Callable[[Mapping[str, Any]], Episode],
    policy: Policy | None,
    seed: int,
) -> tuple[Episode, np.ndarray]:
    """One episode, and its reward at each step."""
    observation, info = link.reset(seed)
    episode, signals = start(link.case(planner, observation, info)), link.signals(observation, info)
    reward = np.full(episode.steps, np.nan)
    for step in range(episode.steps):
        proposed = None if policy is None else link.proposal(planner, policy(observation))
        action = link.action(episode.step(**signals, proposed=proposed).best_effort)
        observation, reward[step], terminated, truncated, info = link.env.step(action)
        signals = link.signals(observation, info)
        if terminated or truncated:
            break
    episode.end(signals["state"], output=signals.get("output"))
    return episode, reward


def _check_counts(episodes: int, steps: int | None, seed: int) -> None:
    check_count("episodes", episodes)
    check_count("steps", 1 if steps is None else steps)
    check_count("seed", seed, least=0)
