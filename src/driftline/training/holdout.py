"""The held-out check, which stops a fit before the network memorises its rows."""

import copy

import torch
from torch import Tensor, nn

from driftline.tensors import row_groups
from driftline.training.objective import Objective, Rows

_SHARE = 0.1
_STRIKES = 3


def split(rows: Rows) -> tuple[Tensor, Tensor]:
    """The indices of the training rows and of the held-out ones.

    Copies of a row stay together, or memorising one would pass for predicting the other. A row that makes up
    a real share of the data is no accident, though, and its copies are split like any other rows.
    """
    count, device, generator = len(rows.middles), rows.middles.device, rows.generator
    group = row_groups(rows.middles)
    sizes = group.bincount()
    common = sizes[group] > max(7, count // 500)
    units, unit = group.where(~common, len(sizes) + torch.arange(count, device=device)).unique(return_inverse=True)

    wanted = max(1, round(len(units) * min(_SHARE, _most_held_out(rows) / count)))
    held = torch.randperm(len(units), generator=generator, device=device)[unit] < wanted
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]


def _most_held_out(rows: Rows) -> int:
    """A wide row costs more to check and says more, so fewer are needed."""
    return min(2048, max(256, (1 << 17) // rows.middles.shape[1]))


class HeldOutCheck:
    """Keeps the weights that do best on held-out rows, and says when later ones are clearly worse."""

    def __init__(self, rows: Rows, held_out: Tensor, objective: Objective, network: nn.Module) -> None:
        self._count, self._objective = len(held_out), objective
        # The same noise at every check, so that two networks are compared on equal terms.
        self._examples = objective.examples(rows.clean(held_out.repeat(-(-2 * _most_held_out(rows) // self._count))))
        self._best = self._losses(network)
        self._strikes = 0
        self.best_step, self.best_weights = 0, copy.deepcopy(network.state_dict())

    @property
    def overfitting(self) -> bool:
        return self._strikes >= _STRIKES

    def update(self, network: nn.Module, step: int, annealed: bool = False) -> None:
        """Check these weights. Those at the end of the learning-rate decay win a close call."""
        losses = self._losses(network)
        excess = losses - self._best
        margin, recent_best = 2 * excess.std(correction=0) / self._count**0.5, step < 2 * self.best_step
        if excess.mean() < (margin if annealed and recent_best else 0):
            self._best, self._strikes = losses, 0
            self.best_step, self.best_weights = step, copy.deepcopy(network.state_dict())
            return
        # Early on, a network is worse than the Gaussian it started as for want of training, not for excess.
        clearly_worse = excess.mean() > margin and step > 200 and not recent_best
        # A few outlying rows can hide the excess in its standard error for ever.
        long_past_best = step > max(1000, 6 * self.best_step)
        self._strikes = self._strikes + 1 if clearly_worse or long_past_best else 0

    @torch.no_grad()
    def _losses(self, network: nn.Module) -> Tensor:
        """The mean loss of each held-out row."""
        return self._objective.losses(network, self._examples).reshape(-1, self._count).mean(0)
