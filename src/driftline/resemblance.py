"""Measures of samples against data."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from driftline.tensors import TILE, fixed_subset, row_groups, spans


def standardised(rows: Tensor, reference: Tensor) -> Tensor:
    """In float64 deviations of ``reference``, and 0 in the columns in which it does not vary."""
    scale, centre = torch.std_mean(reference.double(), 0, correction=0)
    return ((rows - centre) / scale).masked_fill((scale == 0) | (reference.amin(0) == reference.amax(0)), 0)


def two_sample_accuracy(samples: Tensor, held_out: Tensor, neighbours: int = 15) -> float:
    """Leave-one-out accuracy of a nearest-neighbour vote between two sets of equal size; 0.5 is perfect."""
    pool = torch.cat([samples.double(), held_out.double()])
    pool = standardised(pool, pool)
    # Shuffled, so that ties between equal rows favour neither set.
    order = fixed_subset(len(pool), len(pool))
    pool, is_sample = pool[order], order < len(samples)
    correct = 0
    for rows in spans(len(pool), TILE // len(pool)):
        distances = torch.cdist(pool[rows], pool)
        distances.diagonal(rows.start).fill_(torch.inf)
        votes = is_sample[distances.topk(neighbours, largest=False).indices].sum(1)
        correct += int(((votes > neighbours / 2) == is_sample[rows]).sum())
    return correct / len(pool)


def nearest_two(rows: Tensor, others: Tensor, skip: int = 0) -> tuple[Tensor, Tensor]:
    """The distances and indices of each row's two nearest ``others``, after ``skip``, in their deviations."""
    rows, others = standardised(rows, others), standardised(others, others)
    lengths, count = others.square().sum(1), min(2 + skip, len(others))
    pieces = spans(len(rows), max(16, TILE // len(others)))
    index = torch.cat(
        [lengths.addmm(rows[piece], others.T, alpha=-2).topk(count, largest=False)[1] for piece in pieces]
    )
    # The product picks them, and differences measure them, so that a copy is at exactly 0.
    distances, order = (rows[:, None] - others[index]).norm(dim=2).sort(1)
    missing = (0, 2 + skip - count)
    return pad(distances, missing, value=torch.inf)[:, skip:], pad(index.gather(1, order), missing)[:, skip:]


def is_copy(distances: Tensor) -> Tensor:
    return 3 * distances[:, 0] < distances[:, 1]


def copy_share(rows: Tensor, training: Tensor) -> float:
    """The share of rows that are three times closer to one distinct training row than to any other."""
    return float(is_copy(nearest_two(rows, distinct_rows(training)[0])[0]).double().mean())


def own_copy_share(training: Tensor, probes: Tensor) -> float:
    """That share for the training rows at ``probes``, each against the rest. It is what new real rows would score."""
    distinct, repeats, _ = distinct_rows(training)
    copies = is_copy(nearest_two(training[probes], distinct, skip=1)[0]) | (repeats[probes] > 1)
    return float(copies.double().mean())


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One of each, how often every row occurs, and where each of the first stands."""
    group = row_groups(rows.double())
    counts = group.bincount()
    first = group.argsort(stable=True)[counts.cumsum(0) - counts]
    return rows[first], counts[group], first
