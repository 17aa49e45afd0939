"""How the logged controls move: the directions that refinement tries first, and the price of others."""

import torch
from torch import Tensor

from pdeguard.control.data.runs import Fitted
from pdeguard.control.models.codec import whitening
from pdeguard.control.models.neural.network import SAMPLE_ROWS, windows

WINDOW = 3  # consecutive controls whitened together: level, slope and curvature
LIBRARY = 2048  # logged controls kept for joins, which bounds the stored model's size


class ControlPrior(Fitted):
    in_time: Tensor  # (steps, steps), a square root of the controls' covariance over time
    whiten: Tensor  # of a few consecutive controls
    library: Tensor  # (runs, steps, m), logged controls to join into new ones; none for a task with a target
    merit: Tensor  # (runs,), their weights exp(−W)

    @classmethod
    def fit(cls, control: Tensor, weights: Tensor, keep_library: bool) -> "ControlPrior":
        steps, kept = control.shape[1], LIBRARY if keep_library else 0
        sample = control[: max(SAMPLE_ROWS // steps, 2000)]
        series = (sample / sample.std((0, 1)).clamp_min(1e-12)).mT.flatten(0, 1).double()
        variance, basis = torch.linalg.eigh(series.T @ series / len(series))
        rows = windows(sample, min(WINDOW, steps)).flatten(0, 1)
        return cls(
            # The floor keeps open the ways of moving that the logs never tried.
            in_time=((basis * (variance.clamp_min(0) + 1e-3).sqrt()) @ basis.T).float(),
            whiten=whitening(rows, rows.shape[1])[:-1],
            library=control[:kept].clone(),
            merit=weights[:kept].float(),
        )

    def distance(self, change: Tensor) -> Tensor:
        """The mean square of a change to a control, where the logs' own variation counts as about 1."""
        length = len(self.whiten) // change.shape[-1]
        if change.shape[1] < length:
            change = torch.cat([change[:, :1].expand(-1, length - change.shape[1], -1), change], 1)
        return (windows(change, length) @ self.whiten).square().mean((1, 2))
