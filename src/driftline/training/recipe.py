"""The choices of a fit, derived from the data."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from driftline.moments import Moments
from driftline.nets.mlp import Architecture
from driftline.noise import Family
from driftline.noise.standard import is_gaussian
from driftline.scales import Scales, spacing


@dataclass(frozen=True)
class Recipe:
    """Every setting of a fit. ``smoothing`` is the lowest noise level that the network learns."""

    scales: Scales
    smoothing: float
    architecture: Architecture
    batch_size: int
    learning_rate: float

    @classmethod
    def of(cls, points: Tensor, moments: Moments, noise: Family, event_shape: tuple[int, ...]) -> Self:
        """The recipe for standardised ``(count, n)`` points."""
        dimension, gap = points.shape[1], spacing(points) or 1.0
        if dimension == 1:
            # On a line, rows lie far closer together than any detail that they could reveal.
            gap *= max(1.0, len(points) ** 0.5 / 2)
        # Nothing finer than the gaps between rows can be learnt, but in many dimensions those gaps are wide
        # while single columns still have sharp features.
        fine = min(max(gap / 2, 1e-4), 0.05)
        scales = Scales.of(fine=fine, coarse=moments.widest, radius=float(points.norm(dim=1).max()))
        top_frequency = min(0.5 / gap, 300.0)
        waves = min(64, round(14 * math.log(top_frequency))) if top_frequency > 2 else 0
        width = 128 if dimension <= 16 else 256 if dimension <= 128 else 512
        reach = None if is_gaussian(noise) else float((points - moments.mean).abs().max())
        architecture = Architecture(width, 3, waves, max(top_frequency, 1.0), reach)
        return cls(
            scales.under(noise, event_shape),
            noise.time_of(min(fine / 4, 2e-3), event_shape),
            architecture,
            1024 if dimension <= 16 else 512,
            min(0.01, 2.56 / width),
        )

    def times(self, quantiles: Tensor) -> Tensor:
        """Times to train on: log-normal, with 95% between the fine scale and twice the coarse one.

        A fifth are drawn around the coarse scale instead, where the flow shares out the mass among the modes.
        """
        large = quantiles > 0.8
        normal = torch.special.ndtri(torch.where(large, (quantiles - 0.8) / 0.2, quantiles / 0.8).clamp(1e-9, 1 - 1e-9))
        low, high = math.log(self.scales.fine), math.log(2 * self.scales.coarse)
        return torch.where(
            large, math.log(self.scales.coarse) + normal, (low + high) / 2 + normal * (high - low) / 4
        ).exp()
