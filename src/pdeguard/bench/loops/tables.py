"""The closed loop's table: J, limits, refusals and time on each plant, and then the guard."""

from threadpoolctl import threadpool_limits

from pdeguard.bench.loops import episodes
from pdeguard.bench.loops.episodes import Score
from pdeguard.bench.loops.plants import FEW_RUNS, RUNS, LoopBench
from pdeguard.bench.options import Options
from pdeguard.bench.table import Comparison, Row, Table
from pdeguard.control.planner import Planner
from pdeguard.problems.process.catalogue import DEVELOPMENT, HELD_BACK

PUBLIC = ("cstr", "four_tank", "kuramoto", "pendulum")  # these have an oracle
HELD_BACK_LOOPS = ("kiln", "fermenter", "penstock")
METHODS = ("nothing", "oracle", "peer", "pdeguard", "few-runs", "guard", "endurance")
LONG_PLANT, LONG_STEPS, QUICK_LONG_STEPS = "cstr", 100_000, 20
MOST_PAST_LIMIT, MOST_REFUSED, MOST_CHANGED = 0.005, 0.02, 0.05
NOTES = [
    "J is the mean squared tracking error of the true values. Every method meets the same episodes.",
    "A time is the median of a controller's steps, on one thread. Those of the peer and the oracle are kept "
    "in the cache, so delete it to time them again.",
    "The oracle knows the true model, the state and the present upset. Nobody sees a target change coming.",
    "The peer's MPC is a general one, in NumPy: a linear MPC that is built for its plant would be faster.",
    "The reactor's logs leave out the runs that ignite.",
    "The good controller behind the guard is the peer. For the guard, `refused` counts the changed moves.",
]


def bench_loops(options: Options) -> Table:
    methods, rows, comparisons = options.chosen(METHODS), [], []
    names = options.chosen_plants(PUBLIC, HELD_BACK_LOOPS, others=[*DEVELOPMENT, *HELD_BACK])
    for bench in [LoopBench(name, options) for name in names]:
        planner = bench.train() if {"pdeguard", "guard", "endurance"} & {*methods} else None
        few = bench.train(FEW_RUNS) if "few-runs" in methods else None
        with threadpool_limits(1):
            scores = _scores(bench, methods, planner, few)
            rows += _rows(bench.name, scores)
            if planner and "endurance" in methods and (bench.name == LONG_PLANT or len(names) == 1):
                rows += _endurance(bench, planner)
        comparisons.append(Comparison(bench.name, {name: _figures(score) for name, score in scores.items()}))
    return Table("The closed loop", rows, NOTES, comparisons=[c for c in comparisons if c.methods])


def _scores(
    bench: LoopBench, methods: list[str], planner: Planner | None, few: Planner | None
) -> dict[str, Score]:
    scores = {}
    if "nothing" in methods:
        scores["nothing"] = bench.nothing()
    if "oracle" in methods and bench.name in PUBLIC:
        scores["oracle"] = bench.oracle()
    if "peer" in methods:
        scores |= {"peer": bench.peer(RUNS), "peer, few runs": bench.peer(FEW_RUNS)}
    if planner and "pdeguard" in methods:
        scores["pdeguard"] = bench.play(episodes.controlled(planner))
    if few:
        scores["pdeguard, few runs"] = bench.play(episodes.controlled(few))
    if planner and "guard" in methods:
        for name, proposer in (("random", episodes.random_moves), ("reckless", episodes.reckless)):
            scores[name] = bench.play(proposer)
            scores[f"{name}, guarded"] = bench.play(episodes.guarded(planner, proposer))
        scores["good, guarded"] = bench.play(episodes.guarded(planner, bench.peer_method()))
    return scores


def _rows(plant: str, scores: dict[str, Score]) -> list[Row]:
    rows = []

    def add(key: str, what: str, value: float, most: float | None) -> None:
        target = None if most is None else ("≤", most)
        rows.append(Row(f"{plant}_{key}", f"{plant}: {what}", value, target=target))

    for key, suffix in (("", ""), ("few_", ", few runs")):
        if ours := scores.get(f"pdeguard{suffix}"):
            peer, oracle = scores.get(f"peer{suffix}"), scores.get(f"oracle{suffix}")
            most = peer.cost if peer else None
            if peer and oracle:  # half the peer's excess, or 5% of the oracle's J
                most = max((peer.cost + oracle.cost) / 2, 1.05 * oracle.cost)
            add(f"{key}J", f"J{suffix}", ours.cost, most)
            add(f"{key}past_limit", f"steps past a limit{suffix}", ours.past_limit, MOST_PAST_LIMIT)
            add(f"{key}refused", f"steps refused{suffix}", ours.refused, MOST_REFUSED)
            if oracle:
                add(
                    "time_ratio", "a step's time ÷ the oracle's", ours.milliseconds / oracle.milliseconds, 0.5
                )
    if ours := scores.get("pdeguard"):
        add("ms", "one step, ms", ours.milliseconds, 3)
    for name in ("random", "reckless", "good"):
        if guard := scores.get(f"{name}, guarded"):
            add(
                f"guard_{name}",
                f"steps past a limit, guarding {name} moves",
                guard.past_limit,
                MOST_PAST_LIMIT,
            )
    if good := scores.get("good, guarded"):
        add("guard_changed", "good moves that the guard changed", good.refused, MOST_CHANGED)
    return rows


def _endurance(bench: LoopBench, planner: Planner) -> list[Row]:
    steps = QUICK_LONG_STEPS if bench.options.quick else LONG_STEPS
    growth, ratio = episodes.endure(
        bench.environment, episodes.controlled(planner), steps, bench.options.seed
    )
    what = f"{bench.name}, {steps:,} steps"
    return [
        Row("long_memory_mb", f"{what}: growth of memory, MB", growth, target=("≤", 2)),
        Row("long_time_ratio", f"{what}: a late step's time ÷ an early one's", ratio, target=("≤", 1.2)),
    ]


def _figures(score: Score) -> dict[str, float | str]:
    return {
        "J": score.cost,
        "past a limit": score.past_limit,
        "refused": score.refused,
        "ms": score.milliseconds,
    }
