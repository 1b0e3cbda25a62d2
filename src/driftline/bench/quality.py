"""Measures of samples against data."""

import torch
from torch import Tensor

from driftline.tensors import TILE, spans


def two_sample_accuracy(samples: Tensor, held_out: Tensor, neighbours: int = 15) -> float:
    """Leave-one-out accuracy of a nearest-neighbour vote between two sets of equal size; 0.5 is perfect."""
    pool = torch.cat([samples.double(), held_out.double()])
    pool = (pool - pool.mean(0)) / pool.std(0).clamp(min=1e-300)
    is_sample = torch.arange(len(pool)) < len(samples)
    correct = 0
    for rows in spans(len(pool), TILE // len(pool)):
        distances = torch.cdist(pool[rows], pool)
        distances.diagonal(rows.start).fill_(torch.inf)
        votes = is_sample[distances.topk(neighbours, largest=False).indices].sum(1)
        correct += int(((votes > neighbours / 2) == is_sample[rows]).sum())
    return correct / len(pool)


def copy_share(rows: Tensor, training: Tensor) -> float:
    """The share of rows that are three times closer to one training row than to any other."""
    centre, scale = training.double().mean(0), training.double().std(0).clamp(min=1e-300)
    rows, training = (rows - centre) / scale, (training - centre) / scale
    pieces = spans(len(rows), TILE // len(training))
    nearest = torch.cat([torch.cdist(rows[piece], training).topk(2, largest=False).values for piece in pieces])
    return float((3 * nearest[:, 0] < nearest[:, 1]).double().mean())
