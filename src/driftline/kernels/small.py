"""The float32 CPU kernel for a small set of points: every difference, vectorised across the rows."""

import math

import numpy as np
import torch
from torch import Tensor

from driftline.kernels.compiled import Array, compiled, in_threads, narrow_exp2
from driftline.kernels.points import PointSet, Posterior

_ROWS = 64
# Past this exponent at its nearest point, float32 would round a row's log weights too coarsely.
_MOST_EXPONENT = 150


def small_posterior(data: PointSet, x: Tensor, t: Tensor) -> tuple[Posterior, Tensor | None]:
    """The sums, and a mask of the rows, if any, that lie too far out for this kernel."""
    points, weights, box = data.small
    queries, times = np.ascontiguousarray(x.detach().numpy()), np.array(t.detach().numpy())
    (count, dimension), mean, sums = points.shape, np.empty_like(queries), np.empty((3, len(queries)))

    def run(part: slice) -> None:
        work = np.empty((count + 3 * dimension + 3, _ROWS), np.float32)
        _sum_all(points, weights, box, queries[part], times[part], work, mean[part], *sums[:, part])

    in_threads(run, len(queries), count * (1 + dimension // 4))
    offset, log_mass, exponent = torch.from_numpy(sums)
    served = sums[2].max() < _MOST_EXPONENT
    return Posterior(torch.from_numpy(mean), offset, log_mass), None if served else ~(exponent < _MOST_EXPONENT)


@compiled
def _sum_all(
    points: Array,
    weights: Array,
    box: Array,
    x: Array,
    t: Array,
    work: Array,
    means: Array,
    offsets: Array,
    log_masses: Array,
    exponents: Array,
) -> None:
    count, dimension = points.shape
    columns, totals = work[count : count + dimension], work[count + dimension : count + 2 * dimension]
    # Sums are of offsets from the row's nearest place in the box, which is near whatever matters to it.
    anchors = work[count + 2 * dimension : count + 3 * dimension]
    scale, least, mass = work[-3], work[-2], work[-1]
    for first in range(0, len(x), _ROWS):
        size = min(_ROWS, len(x) - first)
        # A short block repeats its last row, so that every loop has one length.
        for i in range(work.shape[1]):
            row = first + min(i, size - 1)
            scale[i], least[i], mass[i] = math.sqrt(math.log2(math.e) / 2) / max(t[row], 1e-18), 1e38, 0
            for k in range(dimension):
                columns[k, i], totals[k, i] = x[row, k], 0
                anchors[k, i] = min(max(x[row, k], box[0, k]), box[1, k])

        for j in range(count):
            terms, coordinate = work[j], points[j, 0]
            for i in range(len(terms)):
                terms[i] = (columns[0, i] - coordinate) ** 2
            for k in range(1, dimension):
                coordinate = points[j, k]
                for i in range(len(terms)):
                    terms[i] += (columns[k, i] - coordinate) ** 2
            for i in range(len(terms)):
                least[i] = min(least[i], terms[i])
        for j in range(count):
            terms, weight = work[j], weights[j]
            for i in range(len(terms)):
                terms[i] = weight * narrow_exp2((least[i] - terms[i]) * scale[i] * scale[i])
                mass[i] += terms[i]
            for k in range(dimension):
                coordinate = points[j, k]
                for i in range(len(terms)):
                    totals[k, i] += terms[i] * (coordinate - anchors[k, i])

        for i in range(size):
            offsets[first + i], log_masses[first + i] = least[i], np.log(mass[i])
            in_range = 1e-18 < t[first + i] < 1e15 and least[i] < 1e37
            exponents[first + i] = least[i] * np.float64(scale[i]) ** 2 if in_range else np.inf
            for k in range(dimension):
                means[first + i, k] = anchors[k, i] + totals[k, i] / mass[i]
