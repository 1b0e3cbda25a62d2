"""What every kernel takes and gives."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from driftline.moments import weighted_mean
from driftline.tensors import TILE, spans


class Posterior(NamedTuple):
    r"""Sums for each row of ``x``, where :math:`\sum_j \pi_j e^{-\|x - z_j\|^2 / 2t^2} = e^{m - s / 2t^2}`.

    The two parts of the exponent are kept apart so that weights still decide ties as ``t`` reaches 0.

    Attributes:
        mean: The posterior mean, ``(batch, n)``.
        offset: :math:`s`, about the squared distance to the nearest point.
        log_mass: :math:`m`.
    """

    mean: Tensor
    offset: Tensor
    log_mass: Tensor


class Layout(NamedTuple):
    """The points as matrix products see them, measured from an origin that keeps them short."""

    origin: Tensor | None
    squared_norms: Tensor
    radius: float


@dataclass(frozen=True, eq=False)
class PointSet:
    """``(count, n)`` points of any real dtype, with positive normalised weights or ``None`` for equal ones."""

    points: Tensor
    weights: Tensor | None

    @cached_property
    def log_weights(self) -> Tensor:
        count = len(self.points)
        equal = self.points.new_full((), 1 / count, dtype=torch.float64)
        return equal.log().expand(count) if self.weights is None else self.weights.detach().log()

    @cached_property
    def log_weight_range(self) -> float:
        return float(self.log_weights.max() - self.log_weights.min())

    @cached_property
    def layout(self) -> Layout:
        points = self.points.detach()
        # Rounded, so that subtracting it means the same in either precision.
        centre = weighted_mean(points, None).float().double()
        plain, centred = centre.new_empty((2, len(points)))
        for rows in spans(len(points), TILE // points.shape[1]):
            tile = points[rows].double()
            plain[rows] = torch.linalg.vector_norm(tile, dim=1)
            centred[rows] = torch.linalg.vector_norm(tile - centre, dim=1)
        # Centring costs a pass over the data in every call, so it has to earn its place.
        origin, norms = (centre, centred) if 1.5 * centred.max() < plain.max() else (None, plain)
        return Layout(origin, norms.square(), float(norms.max()))

    def shifted(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """``x`` measured from the layout's origin."""
        origin = self.layout.origin
        if origin is None:
            return x.to(dtype)
        wide = torch.promote_types(x.dtype, dtype)
        return (x.to(wide) - origin.to(wide)).to(dtype)

    def product_error(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        r"""One rounding of :math:`x \cdot z - \|z\|^2 / 2` at its largest, for each row of shifted ``x``."""
        radius = self.layout.radius
        return torch.finfo(dtype).eps / 2 * radius * (torch.linalg.vector_norm(x, dim=-1).double() + radius / 2)


def sharpness(t: Tensor) -> Tensor:
    """``1 / 2t²``, kept finite at ``t = 0`` so that a tie gives 0 and not NaN."""
    return 0.5 / t.square().clamp(min=1e-150)


def exponent_tolerance(dtype: torch.dtype) -> float:
    """The rounding error allowed in a log weight, for results of this dtype."""
    return 1e-11 if dtype == torch.float64 else 1e-4


def negligible_exponent(data: PointSet, dtype: torch.dtype) -> float:
    """Points this far below the largest log weight hold less than one rounding of the mass, all together."""
    return math.log(len(data.points) / torch.finfo(dtype).eps)
