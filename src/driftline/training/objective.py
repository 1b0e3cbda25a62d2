"""Noisy training examples, and the loss on them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftline.training.recipe import Recipe


class Examples(NamedTuple):
    x: Tensor
    level: Tensor
    noise: Tensor

    def losses(self, network: nn.Module) -> Tensor:
        """The denoiser's squared error on each, weighted to be about 1 at every level (Karras et al. 2022)."""
        return (network(self.x, self.level) - self.noise).square().mean(1) * (1 + self.level.square())


@dataclass(frozen=True)
class Rows:
    """Standardised data, each value a cell with a middle and a length (see ``ColumnTransform``)."""

    middles: Tensor
    lengths: Tensor | None
    generator: torch.Generator

    def clean(self, index: Tensor | slice) -> Tensor:
        """These rows, each value drawn uniformly from its cell."""
        middles = self.middles[index]
        if self.lengths is None:
            return middles
        offsets = torch.empty_like(middles).uniform_(-0.5, 0.5, generator=self.generator)
        return middles.addcmul(self.lengths[index], offsets)

    def examples(self, index: Tensor, recipe: Recipe) -> Examples:
        """Two examples for each row, first all with one noise and then all with its opposite.

        At low levels most of a gradient is noise that the opposite example cancels.
        """
        clean = self.clean(index).repeat(2, 1)
        normal = clean.new_empty((len(index), clean.shape[1])).normal_(generator=self.generator)
        level, noise = recipe.levels(len(index), self.generator).repeat(2), torch.cat([normal, -normal])
        return Examples(clean.addcmul(level[:, None], noise), level, noise)
