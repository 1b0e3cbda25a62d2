"""Picking, row by row, the cheapest kernel that is accurate enough."""

from collections.abc import Callable

import torch
from torch import Tensor

from driftline.kernels.direct import direct_posterior
from driftline.kernels.points import PointSet, Posterior, exponent_tolerance
from driftline.kernels.products import dense_posterior, screen, sparse_posterior
from driftline.tensors import TILE, is_tracked, spans, working_dtype

# Below this many numbers of data, no call would repay loading a compiled kernel.
_TINY_DATA = 64
_FUSED_DIMENSION = 8
# The fused kernel measures from the nearest point, so lighter weights than this would underflow in it.
_FUSED_LOG_WEIGHT_RANGE = 500
_MOST_ROWS = 4096


def posterior(data: PointSet, x: Tensor, t: Tensor) -> Posterior:
    """Posterior sums for float32 or float64 ``x`` of shape ``(batch, n)``, at float64 times ``(batch,)``."""
    tracked = any(is_tracked(tensor) for tensor in (x, t, data.points, data.weights) if tensor is not None)
    if tracked or data.points.numel() <= _TINY_DATA:
        return direct_posterior(data, x, t)
    if x.is_cpu and x.shape[1] <= _FUSED_DIMENSION and data.log_weight_range < _FUSED_LOG_WEIGHT_RANGE:
        from driftline.kernels.fused import fused_posterior  # numba takes a while to import

        return fused_posterior(data, x, t)

    dtype = torch.promote_types(x.dtype, working_dtype(data.points))
    if not _float32_products_are_sound(data, x, t):
        dtype = torch.float64
    blocks = spans(len(x), min(_MOST_ROWS, 4 * TILE // x.shape[1]))
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        first, *others = (_by_products(data, x[rows], t[rows], dtype) for rows in blocks)
    return Posterior(*map(torch.cat, zip(first, *others, strict=True))) if others else first


def _by_products(data: PointSet, x: Tensor, t: Tensor, dtype: torch.dtype) -> Posterior:
    queries = data.shifted(x, dtype)
    rough = data.product_error(queries, dtype) >= exponent_tolerance(x.dtype) * t.square()
    if not rough.any():
        return dense_posterior(data, queries, t)
    if not rough.all():
        smooth = dense_posterior(data, queries[~rough], t[~rough])
        return _completed(smooth, rough, x, t, lambda x, t: _by_products(data, x, t, dtype))

    row, column, crowded = screen(data, queries, t, x.dtype)
    sparse = sparse_posterior(data, x, t, row, column)
    if not crowded.any():
        return sparse
    settled = Posterior(*(part[~crowded] for part in sparse))
    if dtype == torch.float64:
        return _completed(settled, crowded, x, t, lambda x, t: direct_posterior(data, x, t))
    return _completed(settled, crowded, x, t, lambda x, t: _by_products(data, x, t, torch.float64))


def _completed(
    known: Posterior, missing: Tensor, x: Tensor, t: Tensor, kernel: Callable[[Tensor, Tensor], Posterior]
) -> Posterior:
    """Interleave the ``known`` rows with what ``kernel`` gives for the ``missing`` ones."""
    order = missing.argsort(stable=True).argsort()
    rest = kernel(x[missing], t[missing])
    return Posterior(*(torch.cat(pair)[order] for pair in zip(known, rest, strict=True)))


def _float32_products_are_sound(data: PointSet, x: Tensor, t: Tensor) -> bool:
    """The error bounds assume true float32: no TF32 or bfloat16 inside, and squares that stay in range."""
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    in_range = 1e-12 < data.layout.radius < 1e12 and bool(t.max() < 1e12)
    return in_range and backend.matmul.fp32_precision in ("none", "ieee")
