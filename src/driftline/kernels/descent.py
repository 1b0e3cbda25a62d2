r"""The CPU kernel for few dimensions: one compiled descent of the tree for each row that no lattice serves.

Nearer nodes come first, so the mass found so far is soon a good lower bound on the whole. A node is dropped if all the
weight in the tree, at that node's distance, would be under the tolerance of that mass.
"""

import math

import numpy as np
import torch
from torch import Tensor

from driftline.kernels.compiled import Array, compiled, in_threads, narrow_exp2, wide_exp2
from driftline.kernels.lattice import LEAST_POINTS
from driftline.kernels.points import PointSet, Posterior, mass_tolerance
from driftline.kernels.tree import Tree

_LOG2_E = math.log2(math.e)
# Nodes up to this size are summed whole, if they are not much wider than the kernel.
_RUN = 2048
# Float32 serves while everything that matters is within this many halvings of the kernel's peak.
_FLOAT32_HALVINGS = 56


def tree_posterior(data: PointSet, x: Tensor, t: Tensor) -> Posterior:
    tree, tolerance, single = data.tree, mass_tolerance(x.dtype), x.dtype == torch.float32
    queries, times = np.ascontiguousarray(x.detach().numpy(), np.float64), np.array(t.detach().numpy())
    narrow = single and tree.columns.dtype == np.float32 and x.shape[1] <= 3
    mean, offset, mass = np.zeros(queries.shape), np.zeros(len(x)), np.zeros(len(x))

    def add(points: Tree, rows: Array, tolerance: float) -> None:
        def run(part: slice) -> None:
            # A stack of nodes and their gaps; a node's mass, and that times its mean; its terms.
            workspace = np.empty(64, np.int64), np.empty(64), np.empty(4 + x.shape[1]), np.empty(_RUN)
            _descend(points, queries, times, rows[part], tolerance, narrow, workspace, mean, offset, mass)

        in_threads(run, len(rows), points.columns.shape[1])

    if single and len(data.points) >= LEAST_POINTS.get(x.shape[1], math.inf):
        mean, mass = data.lattices.sums(queries, times, tolerance)
        if (strays := data.lattices.strays) is not None:
            add(strays, np.flatnonzero(mass), tolerance / 10)
    add(tree, np.flatnonzero(mass == 0), tolerance)
    return Posterior(*map(torch.from_numpy, (mean, offset, np.log(mass / tree.total_weight))))


@compiled
def _descend(
    tree: Tree,
    queries: Array,
    times: Array,
    rows: Array,
    tolerance: float,
    narrow: bool,
    workspace: tuple[Array, Array, Array, Array],
    means: Array,
    offsets: Array,
    masses: Array,
) -> None:
    """Add ``weight · 2^(-rate · (distance² - offset))`` to each row's mass, and update its mean under that."""
    dimension, boxes, ranges = queries.shape[1], tree.boxes, tree.ranges
    stack, stack_gaps, part, scratch = workspace
    for row in rows:
        x, t = queries[row], max(times[row], 1e-75)
        rate = _LOG2_E / (2 * t * t)
        mass = masses[row]
        offset = 0.0 if mass else 1e300
        reach = np.log2(tree.total_weight / (tolerance * mass)) / rate if mass else 1e300
        for k in range(dimension):
            means[row, k] *= mass
        stack[0], stack_gaps[0], top = 0, _gap(boxes, 0, x), 1
        while top:
            top -= 1
            node, gap = stack[top], stack_gaps[top]
            if gap > reach:
                continue
            start, stop, child = ranges[node, 0], ranges[node, 1], 2 * node + 1
            least, leaf = 0.0, child >= len(ranges)
            in_range = narrow and rate * reach < _FLOAT32_HALVINGS and 1e-25 < t < 1e25
            if leaf or (stop - start <= _RUN and _is_within(boxes, node, x, t, reach)):
                if in_range:
                    _sum_narrow(tree, start, stop, x, rate, part)
                else:
                    least = _sum_wide(tree, start, stop, x, rate, reach, scratch, part)
            else:
                first, second = _gap(boxes, child, x), _gap(boxes, child + 1, x)
                stack[top], stack_gaps[top] = child + (first <= second), max(first, second)
                stack[top + 1], stack_gaps[top + 1] = child + (first > second), min(first, second)
                top += 2
                continue

            if part[0] <= 0:
                continue
            fade, gain = 1.0, 1.0
            if least < offset:
                fade, offset = np.exp2((least - offset) * rate) if mass else 0.0, least
            elif least > offset:
                gain = np.exp2((offset - least) * rate)
            mass = mass * fade + part[0] * gain
            for k in range(dimension):
                means[row, k] = means[row, k] * fade + part[1 + k] * gain
            # Beyond this squared distance, the kernel is below its share of the tolerance. The factor keeps ties.
            reach = (offset + np.log2(tree.total_weight / (tolerance * mass)) / rate) * (1 + 1e-14)
        for k in range(dimension):
            means[row, k] /= mass
        offsets[row], masses[row] = offset, mass


@compiled
def _gap(boxes: Array, node: int, x: Array) -> float:
    """The squared distance to a node's box."""
    squared = 0.0
    for k in range(len(x)):
        squared += max(boxes[node, 0, k] - x[k], x[k] - boxes[node, 1, k], 0.0) ** 2
    return squared


@compiled
def _is_within(boxes: Array, node: int, x: Array, t: float, reach: float) -> bool:
    """Whether splitting this node would drop little of it."""
    farthest = width = 0.0
    for k in range(len(x)):
        low, high = np.float64(boxes[node, 0, k]), np.float64(boxes[node, 1, k])
        farthest, width = farthest + max(x[k] - low, high - x[k]) ** 2, max(width, high - low)
    return bool(width < len(x) * t or farthest < max(1.5, len(x) / 2) * reach < 1e300)


@compiled
def _sum_narrow(tree: Tree, start: int, stop: int, x: Array, rate: float, part: Array) -> None:
    """In float32 and up to three dimensions, as one loop. Missing dimensions repeat the first, at a scale of 0."""
    one, other = int(len(x) > 1), 2 * int(len(x) > 2)
    us, vs, ws = tree.columns[0, start:stop], tree.columns[one, start:stop], tree.columns[other, start:stop]
    weights, weighted = tree.weights[start:stop], len(tree.weights) > 0
    u, v, w = np.float32(x[0]), np.float32(x[one]), np.float32(x[other])
    root = np.sqrt(rate)
    u_scale, v_scale, w_scale = np.float32(root), np.float32(root * one), np.float32(root * other / 2)
    # Sums are of offsets from one point, which keeps the digits of data far from the origin.
    u_first, v_first, w_first = np.float32(us[0]), np.float32(vs[0]), np.float32(ws[0])
    mass = u_total = v_total = w_total = np.float32(0)
    for j in range(len(us)):
        a, b, c = np.float32(us[j]), np.float32(vs[j]), np.float32(ws[j])
        du, dv, dw = (a - u) * u_scale, (b - v) * v_scale, (c - w) * w_scale
        term = narrow_exp2(-(du * du + dv * dv + dw * dw))
        if weighted:
            term *= np.float32(weights[j])
        mass += term
        u_total += term * (a - u_first)
        v_total += term * (b - v_first)
        w_total += term * (c - w_first)
    part[0] = mass
    part[1] = u_total + part[0] * u_first
    part[2] = v_total + part[0] * v_first
    part[3] = w_total + part[0] * w_first


@compiled
def _sum_wide(
    tree: Tree, start: int, stop: int, x: Array, rate: float, reach: float, terms: Array, part: Array
) -> float:
    """In float64, measured from the nearest of these points, whose squared distance it returns."""
    size, weights, weighted = stop - start, tree.weights[start:stop], len(tree.weights) > 0
    for j in range(size):
        terms[j] = 0.0
    for k in range(len(x)):
        column, coordinate = tree.columns[k, start:stop], x[k]
        for j in range(size):
            terms[j] += (column[j] - coordinate) ** 2
    # Non-negative floats sort as their bits do, and a minimum of integers vectorises.
    least_bits = np.float64(terms[0]).view(np.int64)
    for j in range(size):
        least_bits = min(least_bits, np.float64(terms[j]).view(np.int64))
    least, mass = np.int64(least_bits).view(np.float64), 0.0
    if least <= reach:
        for j in range(size):
            term = wide_exp2((least - terms[j]) * rate)
            terms[j] = term * weights[j] if weighted else term
            mass += terms[j]
        for k in range(len(x)):
            column, total = tree.columns[k, start:stop], 0.0
            for j in range(size):
                total += terms[j] * column[j]
            part[1 + k] = total
    part[0] = mass
    return float(least)
