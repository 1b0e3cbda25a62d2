"""The reference kernel: float64 tiles in plain torch, differentiable to any order in either mode."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Self

import torch
from torch import Tensor

from driftline.kernels.points import PointSet, Posterior, exponent_tolerance, sharpness
from driftline.tensors import TILE, is_tracked, is_transformed, spans, untracked

_QUERIES = 256
_PRODUCT_DIMENSION = 8


def direct_posterior(data: PointSet, x: Tensor, t: Tensor) -> Posterior:
    tiling = _Tiling.of(data, x, t)
    log_weights = data.log_weights if data.weights is None else data.weights.log()
    inputs = x.double(), sharpness(t), data.points, log_weights
    several = len(tiling.blocks) * len(tiling.tiles) > 1
    if several and any(map(is_tracked, inputs)) and not any(map(is_transformed, inputs)):
        return Posterior(*_Recomputed.apply(tiling, *inputs))
    return tiling.sums(*inputs)


def merge(sharp: Tensor, first: Posterior, second: Posterior) -> Posterior:
    """The sums over two disjoint sets of points, combined."""
    offset = first.offset.minimum(second.offset)
    log_masses = torch.stack([part.log_mass - (part.offset - offset) * sharp for part in (first, second)])
    shares = log_masses.softmax(0)[..., None]
    return Posterior(shares[0] * first.mean + shares[1] * second.mean, offset, log_masses.logsumexp(0))


@dataclass(frozen=True)
class _Tiling:
    """Blocks of rows against tiles of points.

    Attributes:
        by_products: Whether distances may come from a matrix product, which is far faster in many dimensions.
    """

    data: PointSet
    by_products: bool
    blocks: list[slice]
    tiles: list[slice]

    @classmethod
    def of(cls, data: PointSet, x: Tensor, t: Tensor) -> Self:
        count, dimension = data.points.shape
        by_products = dimension > _PRODUCT_DIMENSION and not is_transformed(data.points)
        if by_products:
            error = data.product_error(untracked(data.shifted(x, torch.float64)), torch.float64)
            by_products = bool(error.max() <= exponent_tolerance(x.dtype) * untracked(t).min().square())
        width = 1 if by_products else dimension
        rows = min(len(x), max(_QUERIES, TILE // (width * count)))
        return cls(
            data, by_products, list(spans(len(x), rows)), list(spans(count, TILE // max(dimension, width * rows)))
        )

    def sums(self, x: Tensor, sharp: Tensor, points: Tensor, log_weights: Tensor) -> Posterior:
        def block(rows: slice) -> Posterior:
            parts = (self.tile_sums(x[rows], sharp[rows], points[tile], log_weights[tile]) for tile in self.tiles)
            return reduce(partial(merge, sharp[rows]), parts)

        return Posterior(*map(torch.cat, zip(*map(block, self.blocks), strict=True)))

    def tile_sums(self, x: Tensor, sharp: Tensor, points: Tensor, log_weights: Tensor) -> Posterior:
        points = points.double()
        if self.by_products:
            queries, keys = self.data.shifted(x, x.dtype), self.data.shifted(points, x.dtype)
            distances = queries.square().sum(1, keepdim=True) + keys.square().sum(1) - 2 * queries @ keys.T
        else:
            distances = (x[:, None] - points).square().sum(2)
        offset = distances.detach().amin(1)
        exponents = log_weights - (distances - offset[:, None]) * sharp[:, None]
        # Subnormal weights slow the product tenfold.
        exponents = exponents.where(exponents > exponents.detach().amax(1, keepdim=True) - 600, -torch.inf)
        return Posterior(exponents.softmax(1) @ points, offset, exponents.logsumexp(1))


class _Recomputed(torch.autograd.Function):
    """Reverse mode that makes each tile again when it is needed. Keeping them would be keeping the matrix."""

    @staticmethod
    def forward(ctx: Any, tiling: _Tiling, *inputs: Tensor) -> tuple[Tensor, ...]:
        sums = tiling.sums(*inputs)
        ctx.tiling = tiling
        ctx.save_for_backward(*inputs, *sums)
        ctx.mark_non_differentiable(sums.offset)
        return tuple(sums)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        inputs, whole = ctx.saved_tensors[:4], Posterior(*(part.detach() for part in ctx.saved_tensors[4:]))
        wanted = [index for index in range(4) if ctx.needs_input_grad[1 + index]]
        seed = Posterior(*seeds)
        if torch.is_grad_enabled():
            # A graph of the gradient, for higher derivatives, has to keep every tile after all.
            # Aliases keep apart inputs of which one was computed from another.
            aliases = [tensor.view_as(tensor) for tensor in inputs]
            again = ctx.tiling.sums(*aliases)
            total = (again.mean * seed.mean).sum() + (again.log_mass * seed.log_mass).sum()
            found = torch.autograd.grad(total, [aliases[index] for index in wanted], create_graph=True)
            return None, *map(dict(zip(wanted, found, strict=True)).get, range(4))

        gradients = {index: inputs[index].new_zeros(inputs[index].shape) for index in wanted}
        for rows in ctx.tiling.blocks:
            for tile in ctx.tiling.tiles:
                places = rows, rows, tile, tile
                leaves = [inputs[i][places[i]].detach().requires_grad_(i in wanted) for i in range(4)]
                with torch.enable_grad():
                    # With the whole's sums held fixed, these terms have the same first derivative as it has.
                    part = ctx.tiling.tile_sums(*leaves)
                    share = (
                        part.log_mass - (part.offset - whole.offset[rows]) * leaves[1] - whole.log_mass[rows]
                    ).exp()
                    pull = seed.log_mass[rows] + (seed.mean[rows] * (part.mean - whole.mean[rows])).sum(1)
                    found = torch.autograd.grad((share * pull).sum(), [leaves[index] for index in wanted])
                for index, gradient in zip(wanted, found, strict=True):
                    gradients[index][places[index]] += gradient
        return None, *map(gradients.get, range(4))
