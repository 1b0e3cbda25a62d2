"""Exponential multistep methods: integrate the polynomial through the latest slopes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from driftline.errors import InputError
from driftline.solvers.rule import Field, Solver, Step, combine


class History(NamedTuple):
    """The latest times and slopes, and the best known state at ``anchor_time``."""

    times: tuple[Tensor, ...]
    slopes: tuple[Tensor, ...]
    anchor: Tensor
    anchor_time: Tensor

    def integral(self, count: int, end: Tensor) -> Tensor:
        """The state at ``end``, by the polynomial through the last ``count`` slopes."""
        weights = _quadrature(torch.stack(self.times[-count:]), self.anchor_time, end)
        return combine(self.anchor, weights, self.slopes[-count:])


@dataclass(frozen=True)
class Multistep(Solver):
    """An Adams method on any grid, at one model call a step.

    Attributes:
        order: 2, 3 or 4.
        corrected: Whether each new slope also corrects the step that led to it, which costs no call.
    """

    order: int
    corrected: bool = False
    exponential: bool = True

    def __post_init__(self) -> None:
        if self.order not in (2, 3, 4):
            raise InputError(f"order is {self.order!r}; a multistep solver has order 2, 3 or 4")

    def steps_within(self, calls: int) -> int:
        return calls - (self.order == 4 and calls > 1)

    def step(self, field: Field, y: Tensor, t: Tensor, t_next: Tensor, memory: History | None) -> Step:
        past = memory or History((), (), y, t)
        times, slopes = (*past.times, t), (*past.slopes, field(y, t))
        known = past._replace(times=times[-self.order :], slopes=slopes[-self.order :])

        if self.order == 4 and len(times) == 2:
            # This slope was taken at a first-order guess, which would hold the whole run to third order.
            known = known._replace(slopes=(slopes[0], field(known.integral(2, t), t)))
        if len(times) < self.order:
            # The anchor stays at the start, so the first steps are redone as more slopes become known.
            return Step(known.integral(self.order, t_next), known)
        anchor = known.integral(self.order, t) if self.corrected or len(times) == self.order else y
        known = known._replace(anchor=anchor, anchor_time=t)
        return Step(known.integral(self.order - self.corrected, t_next), known)


def _quadrature(nodes: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The integral from ``start`` to ``end`` of each Lagrange polynomial of up to four ``nodes``."""
    gaps = nodes[:, None] - nodes
    # Besides the diagonal, nodes coincide only where a row does not move at all.
    same = gaps == 0
    middle, half = (start + end) / 2, (end - start) / 2
    # Two Gauss points integrate a cubic exactly.
    points = torch.stack([middle - half / 3**0.5, middle + half / 3**0.5])[:, None, None]
    factors = ((points - nodes) / gaps.masked_fill(same, 1)).masked_fill(same, 1)
    return half * factors.prod(2).sum(0)
