"""Proposals that no single log holds: the start of any logged control, joined to the end of a good one."""

import torch
from torch import Tensor

from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.problem import PlanningProblem

GOOD = 0.05  # the share of the logs, by exp(−W), that may give an ending: only a good one makes a good join
ELITE = 8  # the best joins of one round, which are joined again in the next
ROUNDS = 3  # so a join can hold pieces of four logged runs
DRAWS = 5  # uniform numbers for each join


def splice(problem: PlanningProblem, estimate: Estimate, draws: Tensor) -> Tensor:
    """The best join for each case, by W. `draws` is (cases, joins, DRAWS), uniform in [0, 1)."""
    library, merit = problem.prior.library, problem.prior.merit
    endings = library[merit.topk(max(1, int(GOOD * len(merit)))).indices]
    best: list[Tensor] = []
    for case, numbers in enumerate(draws):
        if case and torch.equal(numbers, draws[case - 1]):  # the same case again, as padding is
            best.append(best[-1])
            continue
        elite, scores = library[:0], merit[:0]
        for round_ in numbers.tensor_split(ROUNDS):
            head, tail = _pick(library, round_[:, 0]), _pick(endings, round_[:, 1])
            if len(elite):  # keep one half of a good join, or join two of them
                head = _pick(elite, round_[:, 0]).where(round_[:, 4, None, None] < 0.7, head)
                tail = _pick(elite, round_[:, 1]).where(round_[:, 4, None, None] > 0.4, tail)
            joins = _join(head, tail, round_[:, 2], round_[:, 3])
            penalty = problem.guidance(estimate[case : case + 1].repeat(len(joins)), joins).nan_to_num(
                torch.inf
            )
            settled = len(scores) and scores[0] - penalty.min() < problem.scale.resolution
            scores, order = torch.cat([scores, penalty]).sort(stable=True)
            elite, scores = torch.cat([elite, joins])[order[:ELITE]], scores[:ELITE]
            if settled:
                break
        best.append(elite[0])
    return torch.stack(best)


def _pick(controls: Tensor, draws: Tensor) -> Tensor:
    return controls[(draws * len(controls)).long().clamp_max(len(controls) - 1)]


def _join(head: Tensor, tail: Tensor, leave: Tensor, enter: Tensor) -> Tensor:
    """`head` up to a step of its first half, then `tail` from another, holding its last control."""
    steps = torch.arange(head.shape[1], device=head.device)
    leave, enter = ((draws[:, None] * (len(steps) // 2 + 1)).long() for draws in (leave, enter))
    shifted = tail.take_along_dim((steps - leave + enter).clamp(0, len(steps) - 1)[..., None], 1)
    return head.where((steps < leave)[..., None], shifted)
