"""The reference kernel: float64 tiles in plain torch, differentiable to any order in either mode."""

from functools import partial, reduce

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from driftline.kernels.points import PointSet, Posterior, exponent_tolerance, sharpness
from driftline.tensors import TILE, is_tracked, is_transformed, spans, untracked

_QUERIES = 256
_PRODUCT_DIMENSION = 8


def direct_posterior(data: PointSet, x: Tensor, t: Tensor) -> Posterior:
    expand = _products_suffice(data, x, t)
    width = 1 if expand else x.shape[1]
    most_rows = max(_QUERIES, TILE // (width * len(data.points)))
    inputs = [x, t, data.points, *([] if data.weights is None else [data.weights])]
    tiles = list(spans(len(data.points), TILE // max(x.shape[1], width * min(len(x), most_rows))))

    tile_sums = partial(_tile_sums, data, expand)
    several = len(tiles) > 1 or len(x) > most_rows
    if several and any(map(is_tracked, inputs)) and not any(map(is_transformed, inputs)):
        # Reverse mode would otherwise keep every tile, which is the whole matrix.
        tile_sums = partial(checkpoint, tile_sums, use_reentrant=False, preserve_rng_state=False)

    def block(rows: slice) -> Posterior:
        queries, sharp = x[rows].double(), sharpness(t[rows])
        return reduce(partial(merge, sharp), (tile_sums(tile, queries, sharp) for tile in tiles))

    return Posterior(*map(torch.cat, zip(*map(block, spans(len(x), most_rows)), strict=True)))


def merge(sharp: Tensor, first: Posterior, second: Posterior) -> Posterior:
    """The sums over two disjoint sets of points, combined."""
    offset = first.offset.minimum(second.offset)
    one, other = (part.log_mass - (part.offset - offset) * sharp for part in (first, second))
    log_masses = torch.stack([one, other])
    shares = log_masses.softmax(0)[..., None]
    return Posterior(shares[0] * first.mean + shares[1] * second.mean, offset, log_masses.logsumexp(0))


def _products_suffice(data: PointSet, x: Tensor, t: Tensor) -> bool:
    """Whether distances may come from a matrix product, which is far faster in many dimensions."""
    if x.shape[1] <= _PRODUCT_DIMENSION or is_transformed(data.points):
        return False
    error = data.product_error(untracked(data.shifted(x, torch.float64)), torch.float64)
    return bool(error.max() <= exponent_tolerance(x.dtype) * untracked(t).min().square())


def _tile_sums(data: PointSet, expand: bool, tile: slice, x: Tensor, sharp: Tensor) -> Posterior:
    points = data.points[tile].double()
    if expand:
        queries, keys = data.shifted(x, x.dtype), data.shifted(points, x.dtype)
        distances = queries.square().sum(1, keepdim=True) + keys.square().sum(1) - 2 * queries @ keys.T
    else:
        distances = (x[:, None] - points).square().sum(2)
    offset = distances.detach().amin(1)
    log_weights = data.log_weights[tile] if data.weights is None else data.weights[tile].log()
    exponents = log_weights - (distances - offset[:, None]) * sharp[:, None]
    # Subnormal weights slow the product tenfold.
    exponents = exponents.where(exponents > exponents.detach().amax(1, keepdim=True) - 600, -torch.inf)
    return Posterior(exponents.softmax(1) @ points, offset, exponents.logsumexp(1))
