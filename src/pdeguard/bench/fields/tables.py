"""The five field problems: train with the default settings, then score fresh contexts as the paper does."""

import time

from pdeguard.baselines.fields import Anp, ProbConserv
from pdeguard.baselines.fields.catalogue import METHODS
from pdeguard.bench.fields.cases import RANGE, Group, fresh_groups, read_groups
from pdeguard.bench.fields.methods import NOTES, compare
from pdeguard.bench.fields.scores import noise_rows, score_field
from pdeguard.bench.options import Options
from pdeguard.bench.plots.field_methods import profiles_section
from pdeguard.bench.table import Row, Table, peak_memory
from pdeguard.fields.model import FieldModel
from pdeguard.io.store import MANIFEST, check_folder
from pdeguard.problems.families import family
from pdeguard.progress import announce
from pdeguard.training.budget import Budget
from pdeguard.training.device import choose_device
from pdeguard.training.loop import seeded
from pdeguard.workflows.field import DEFAULT_MINUTES

__all__ = ["bench_field"]

CASES, NOISY_CASES, QUICK_CASES = 500, 200, 4


def bench_field(problem: str, options: Options) -> Table:
    """Train the chosen methods on one family, compare them, and hold ours to its targets."""
    names, cases = options.chosen(METHODS), QUICK_CASES if options.quick else CASES
    groups: list[Group] = []
    if options.contexts is not None:
        groups = read_groups(options.contexts, problem)
    elif names != [ProbConserv.name]:
        groups = [group for group in fresh_groups(family(problem), cases, options.seed) if group.key != RANGE]
    trainers = {METHODS[name].network: METHODS[name] for name in names}
    networks = {network: _trained(problem, method, options) for network, method in trainers.items()}
    models = {name: networks[METHODS[name].network] for name in names}

    table = Table(f"Field problem: {problem}", [])
    if ProbConserv.name in models:
        table = score_field(models[ProbConserv.name], problem, cases=cases, seed=options.seed)
        table.rows.extend(
            noise_rows(models[ProbConserv.name], problem, min(cases, NOISY_CASES), options.seed)
        )
    for index, group in enumerate(groups):
        with seeded(options.seed):
            comparisons, sections = compare(problem, group, models)
        table.comparisons.extend(comparisons)
        table.sections.extend(sections)
        announce("Comparing the methods", (index + 1) / len(groups))
    if groups:
        source = "fresh contexts" if options.contexts is None else f"the contexts of {options.contexts.name}"
        table.notes.extend([f"The methods are compared on {source}.", *NOTES])
        table.sections.append(profiles_section())
    for network, model in networks.items():
        key = "training_minutes" + ("" if network == Anp.network else f"_{network}")
        what = f"training {network}, minutes for {model.training['steps']:,} steps"
        table.rows.append(Row(key, what, model.training["minutes"], target=("≤", 10)))
    table.rows.extend(peak_memory(4))
    return table


def _trained(problem: str, method: Anp, options: Options) -> FieldModel:
    """The method's network: the one that an earlier run finished, or else a new one, which is kept."""
    folder, device = options.folder(problem, method.network), choose_device(options.device)
    if folder is not None and (check_folder(folder) / MANIFEST).exists():
        return FieldModel.load(folder, device)
    start, asked = time.monotonic(), options.training()
    budget = Budget.of(asked["minutes"], asked["steps"], default_minutes=DEFAULT_MINUTES)
    model = method.train(family(problem), budget, seed=options.seed, device=device)
    model.training["minutes"] = (time.monotonic() - start) / 60
    if folder is not None:
        model.save(folder)
    return model
