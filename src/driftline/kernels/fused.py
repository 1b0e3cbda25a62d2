"""The CPU kernel for few dimensions: distances, exponentials and sums in one compiled float64 loop."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numba
import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from driftline.kernels.points import PointSet, Posterior, negligible_exponent, sharpness
from driftline.tensors import spans, working_dtype

Array: TypeAlias = npt.NDArray[Any]

_BLOCK = 512
_PAIRS_PER_THREAD = 1 << 20
_LOG2_E = math.log2(math.e)


def _power_of_two_series(degree: int) -> tuple[float, ...]:
    """Coefficients, highest first, of a polynomial that is 2^f on [-1/2, 1/2] and exactly 1 at 0."""
    fitted = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=[-0.5, 0.5])
    return (*map(float, fitted.convert(kind=np.polynomial.Polynomial).coef[:0:-1]), 1.0)


_SERIES = {torch.float32: _power_of_two_series(5), torch.float64: _power_of_two_series(10)}


def fused_posterior(data: PointSet, x: Tensor, t: Tensor) -> Posterior:
    points = data.points.detach().to(working_dtype(data.points)).contiguous().numpy()
    heaviest = data.log_weights.max()
    weights = np.empty(0) if data.weights is None else (data.log_weights - heaviest).exp().numpy()
    cutoff = (negligible_exponent(data, x.dtype) + data.log_weight_range) * _LOG2_E
    queries = x.detach().double().contiguous().numpy()
    rates = (sharpness(t.detach()) * _LOG2_E).numpy()
    nearest, mass, total = np.full(len(x), 1e300), np.zeros(len(x)), np.zeros(queries.shape)

    def run(rows: slice) -> None:
        outputs = nearest[rows], mass[rows], total[rows]
        _accumulate(points, weights, queries[rows], rates[rows], cutoff, _SERIES[x.dtype], *outputs)

    # Plain threads, since numba's own pool is not safe under every caller's threads and forks.
    threads = max(1, min(torch.get_num_threads(), len(x) * len(points) // _PAIRS_PER_THREAD))
    first, *others = spans(len(x), -(-len(x) // threads))
    with ThreadPoolExecutor(threads) as pool:
        running = pool.map(run, others)
        run(first)
        list(running)
    mean, offset, log_mass = map(torch.from_numpy, (total / mass[:, None], nearest, np.log(mass)))
    return Posterior(mean, offset, log_mass + heaviest)


# Each inner loop is simple enough for the compiler to vectorise.
@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz", "nnan"})
def _accumulate(
    points: Array,
    weights: Array,
    x: Array,
    rates: Array,
    cutoff: float,
    series: tuple[float, ...],
    nearest: Array,
    mass: Array,
    total: Array,
) -> None:
    """Add ``weight · 2^(-rate · (distance² - nearest))`` to ``mass``, and that times the point to ``total``."""
    count, dimension = points.shape
    columns = np.empty((dimension, _BLOCK))
    block_weights = np.ones(_BLOCK)
    terms = np.empty(_BLOCK)
    # Non-negative floats sort as their bits do, and a minimum of integers vectorises.
    bits = terms.view(np.int64)
    for start in range(0, count, _BLOCK):
        size = min(_BLOCK, count - start)
        for j in range(size):
            for k in range(dimension):
                columns[k, j] = points[start + j, k]
            if len(weights):
                block_weights[j] = weights[start + j]

        for i in range(len(x)):
            coordinate = x[i, 0]
            for j in range(size):
                terms[j] = (columns[0, j] - coordinate) ** 2
            for k in range(1, dimension):
                coordinate = x[i, k]
                for j in range(size):
                    terms[j] += (columns[k, j] - coordinate) ** 2
            least_bits = bits[0]
            for j in range(size):
                least_bits = min(least_bits, bits[j])
            least, rate = np.int64(least_bits).view(np.float64), rates[i]

            if (least - nearest[i]) * rate > cutoff:
                continue
            if least < nearest[i]:
                fade = np.exp2((least - nearest[i]) * rate)
                mass[i] *= fade
                for k in range(dimension):
                    total[i, k] *= fade
                nearest[i] = least

            offset, block_mass = nearest[i], 0.0
            for j in range(size):
                exponent = (offset - terms[j]) * rate
                whole = np.rint(exponent)
                power = series[0]
                for coefficient in series[1:]:
                    power = power * (exponent - whole) + coefficient
                # Adding 2^52 moves an integer to the low bits; shifted up, it is the exponent of 2^whole.
                biased = np.float64(whole + (2.0**52 + 1023)).view(np.int64)
                term = power * np.int64(biased << 52).view(np.float64) * block_weights[j]
                terms[j] = term if exponent > -cutoff else 0.0
                block_mass += terms[j]
            mass[i] += block_mass
            for k in range(dimension):
                block_total = 0.0
                for j in range(size):
                    block_total += terms[j] * columns[k, j]
                total[i, k] += block_total
