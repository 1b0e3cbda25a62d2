"""A k-d tree of points in few dimensions."""

from typing import NamedTuple

import numpy as np

from driftline.kernels.compiled import Array, compiled

_LEAF = 128


class Tree(NamedTuple):
    """Node ``i`` has children ``2i + 1`` and ``2i + 2``, and holds points ``ranges[i, 0]`` up to ``ranges[i, 1]``.

    Attributes:
        columns: ``(n, count)``, the points in the tree's order.
        weights: ``(count,)``, at most 1; empty if all are 1.
        boxes: ``(nodes, 2, n)``, the least and the greatest of each coordinate.
    """

    columns: Array
    weights: Array
    total_weight: float
    ranges: Array
    boxes: Array


def build(points: Array, weights: Array | None) -> Tree:
    count, dimension = points.shape
    depth = ((count - 1) // _LEAF).bit_length()
    edges = [np.arange(2**level + 1) * count >> level for level in range(depth + 1)]
    ranges = np.concatenate([np.stack([edge[:-1], edge[1:]], 1) for edge in edges])
    shares = np.empty(0) if weights is None else weights / weights.max()
    boxes = np.empty((len(ranges), 2, dimension), points.dtype)
    tree = Tree(np.array(points.T, order="C"), shares, float(shares.sum() or count), ranges, boxes)
    _arrange(tree)
    return tree


@compiled
def _arrange(tree: Tree) -> None:
    """Find each node's box, and split its points at the median of its longest side."""
    for node in range(len(tree.ranges)):
        start, stop = tree.ranges[node, 0], tree.ranges[node, 1]
        longest, length = 0, -1.0
        for k in range(len(tree.columns)):
            column = tree.columns[k, start:stop]
            low = high = column[0]
            for j in range(len(column)):
                low, high = min(low, column[j]), max(high, column[j])
            tree.boxes[node, 0, k], tree.boxes[node, 1, k] = low, high
            if high - low > length:
                longest, length = k, high - low
        if 2 * node + 1 < len(tree.ranges):
            _select(tree.columns, tree.weights, longest, start, stop - 1, tree.ranges[2 * node + 1, 1])


@compiled
def _select(columns: Array, weights: Array, axis: int, first: int, last: int, place: int) -> None:
    """Hoare's selection: afterwards no point before ``place`` is greater along ``axis`` than one from there on."""
    keys, state = columns[axis], 1
    while first < last:
        # Data often comes sorted in some way, which a fixed choice of pivot could take quadratic time over.
        state = state * 48271 % 2147483647
        pivot, i, j = keys[first + state % (last - first + 1)], first, last
        while i <= j:
            while keys[i] < pivot:
                i += 1
            while keys[j] > pivot:
                j -= 1
            if i <= j:
                for k in range(len(columns)):
                    columns[k, i], columns[k, j] = columns[k, j], columns[k, i]
                if len(weights):
                    weights[i], weights[j] = weights[j], weights[i]
                i, j = i + 1, j - 1
        if j < place:
            first = i
        if place < i:
            last = j
