"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each weight matrix's gradient covariances.

With Q and R the eigenvectors of the running means of G Gᵀ and Gᵀ G, a step is W ← W − η Q Adam(Qᵀ G R) Rᵀ.

On these small regression networks it reaches a lower error than Adam in the same time. The libraries'
versions take longer, most of all on an ensemble, whose matrices they rotate one at a time.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM, MEMORY = 0.9, 0.95
GATHER_EVERY, REFRESH_EVERY = 2, 40
LONGEST_SIDE = 1024  # larger matrices get plain Adam


class Soap:
    """The last two axes of a parameter are its matrix; any axes before them hold separate matrices.

    It is no `torch.optim.Optimizer`, whose first use imports the compiler and takes a second.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float = 0.0) -> None:
        self.parameters, self.weight_decay = list(parameters), weight_decay
        self.state: list[dict[str, Any]] = [{} for _ in self.parameters]

    def tensors(self) -> dict[str, Tensor]:
        """The state, for a checkpoint."""
        states = enumerate(self.state)
        return {
            f"soap {i} {key}": torch.as_tensor(value) for i, state in states for key, value in state.items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, value in tensors.items():
            if name.startswith("soap "):
                _, i, key = name.split()
                self.state[int(i)][key] = (
                    int(value) if key == "step" else value.to(self.parameters[int(i)].device, copy=True)
                )

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for weight, state in zip(self.parameters, self.state, strict=True):
            if weight.grad is not None:
                weight.mul_(1 - rate * self.weight_decay).sub_(_direction(weight.grad, state), alpha=rate)


def _direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step=0, first=torch.zeros_like(gradient), second=torch.zeros_like(gradient))
    rotated = gradient.ndim >= 2 and min(gradient.shape[-2:]) > 1 and max(gradient.shape[-2:]) <= LONGEST_SIDE
    if rotated:
        _follow_basis(gradient, state)
        gradient = state["left"].mT @ gradient @ state["right"]
    state["step"] += 1
    first = state["first"].lerp_(gradient, 1 - MOMENTUM)
    second = state["second"].mul_(MEMORY).addcmul_(gradient, gradient, value=1 - MEMORY)
    unbias = (1 - MEMORY ** state["step"]) ** 0.5 / (1 - MOMENTUM ** state["step"])
    direction = (first / second.sqrt().add_(1e-12)).mul_(unbias).clamp_(-3, 3)
    return state["left"] @ direction @ state["right"].mT if rotated else direction


def _follow_basis(gradient: Tensor, state: dict[str, Any]) -> None:
    """Update the row and column covariances and, now and then, their eigenvectors."""
    step = state["step"]
    if step == 0:
        state["rows"], state["columns"] = gradient @ gradient.mT, gradient.mT @ gradient
    elif step % GATHER_EVERY == 0:
        state["rows"].lerp_(gradient @ gradient.mT, 0.03)
        state["columns"].lerp_(gradient.mT @ gradient, 0.03)
    if step % REFRESH_EVERY == 0 or step in (2, 6, 14):
        first = state["left"] @ state["first"] @ state["right"].mT if step else state["first"]
        left, right = _eigenvectors(state["rows"]), _eigenvectors(state["columns"])
        if step:  # each new direction inherits the second moments of the old ones that it overlaps
            state["second"] = (left.mT @ state["left"]).square() @ state["second"]
            state["second"] = state["second"] @ (state["right"].mT @ right).square()
        state.update(left=left, right=right, first=left.mT @ first @ right)


def _eigenvectors(covariance: Tensor) -> Tensor:
    scaled = covariance / covariance.diagonal(dim1=-2, dim2=-1).amax(-1)[..., None, None].clamp_min(1e-30)
    scaled.diagonal(dim1=-2, dim2=-1).add_(1e-6)
    return torch.linalg.eigh(scaled.double()).eigenvectors.to(covariance.dtype).contiguous()
