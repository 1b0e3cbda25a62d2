"""Learning a ``ColumnTransform`` from data."""

import torch
from torch import Tensor

from driftline.data.transform import ColumnTransform, drawn_in
from driftline.errors import InputError
from driftline.pixels import channels_first, laid_out
from driftline.tensors import fixed_subset, flat, row_groups

_MOST_ATOMS = 16
_LEAST_ATOM_ROWS = 8
_LEAST_ATOM_SHARE = 0.01
_LEAST_POINT_SHARE = 0.04
_MOST_ROWS_SEARCHED = 10_000
_LONGEST_CELL = 1.0
_KNEES = (0.01, 0.03, 0.1, 0.3, 1.0)
_MOST_COLUMNS_DRAWN_IN = 2000
_LEAST_DISTINCT = 30
_LEAST_SATURATED_SHARE = 1e-3


def survey_columns(rows: Tensor, tabular: bool = False) -> ColumnTransform:
    """The transform of ``(count, *event)`` data. A table's columns are also given the bounds that they show."""
    # Laid out by columns, which is how it is worked on.
    values = rows.new_empty(flat(rows).T.shape, dtype=torch.float64).T.copy_(flat(rows))
    lowest, highest = values.aminmax(dim=0)
    if not (highest - lowest).square().isfinite().all():
        raise InputError("data has values so large that their squares overflow; rescale it")
    whole, varies = (values == values.round()).all(0), lowest < highest
    searched = values[fixed_subset(len(values), _MOST_ROWS_SEARCHED)]
    group = row_groups(searched)
    novelty = 1 / group.bincount()[group]

    tails = _tails(searched, whole, least_gain=0.2 if tabular else 0.75)
    values = drawn_in(values, tails)
    variance, found = (whole & varies).double() / 12, {}
    mirrors = torch.tensor([[-torch.inf], [torch.inf]]).to(values).repeat(1, len(whole))
    for column, sample in enumerate(searched.T):
        tail = None if tails is None or not tails[1, column] else tails[:, column]
        ends = torch.stack([lowest[column], highest[column]])
        if tail is not None:
            # A stray sample would otherwise be blown up exponentially.
            reach = drawn_in(ends, tail) + ends.new_tensor([-0.5, 0.5])
            far = tail[0] + tail[1] * reach.sinh()
            mirrors[:, column], variance[column] = far.round() if whole[column] else far, 0
        if tabular:
            mirrors[:, column] = ends.where(_is_bounded(drawn_in(sample, tail), ends), mirrors[:, column])
        atoms, shares = _atoms(sample, novelty)
        if len(atoms):
            found[column] = torch.cat([atoms[None], _spread(values[:, column], drawn_in(atoms, tail), shares)])
            widths = found[column][1]
            variance[column] += (shares * widths * (widths + 2 * (variance[column] > 0))).sum() / 12
    table = values.new_zeros((4, max((len(entry.T) for entry in found.values()), default=0), len(whole)))
    table[2] = torch.inf
    for column, entry in found.items():
        table[:, : entry.shape[1], column] = entry

    centre = values.mean(0).where(varies, lowest)
    scale = (variance + values.sub_(centre).norm(dim=0) ** 2 / len(values)).sqrt()
    return ColumnTransform(
        centre,
        scale,
        whole,
        lowest < 0,
        *table,
        tails=tails,
        mirrors=mirrors if mirrors.isfinite().any() else None,
        longest_cell=centre.new_tensor(_LONGEST_CELL),
    )  # type: ignore[misc]


def survey_pixels(images: Tensor, may_be_whole: bool) -> ColumnTransform:
    """The transform of images: one mean and deviation for each channel, clipped where the data saturates."""
    channels = channels_first(images).transpose(0, 1).flatten(1)
    channels = channels if channels.dtype == torch.float64 else channels.float()
    lowest, highest = (end.double() for end in channels.aminmax(dim=1))
    deviation, mean = (moment.double() for moment in torch.std_mean(channels, 1, correction=0))
    if not deviation.isfinite().all():
        raise InputError("data has values so large that their squares overflow; rescale it")
    whole = (channels == channels.round()).all(1) & may_be_whole
    low, high = (
        end.where(
            (channels == end[:, None].to(channels)).sum(1) >= max(2, _LEAST_SATURATED_SHARE * channels.shape[1]), far
        )
        for end, far in ((lowest, -torch.inf), (highest, torch.inf))
    )
    for bottom, top in ((0, 1), (-1, 1), (0, 255)):
        if lowest.min() >= bottom and top / 2 < highest.max() <= top:
            low, high = low.clamp(min=bottom), high.clamp(max=top)
    low = low.clamp(min=0).where(lowest >= 0, low)

    def by_pixel(values: Tensor) -> Tensor:
        return laid_out(values[:, None, None].expand_as(channels_first(images[:1])), images.shape[1:]).flatten()

    scale = by_pixel((deviation.square() + whole / 12).sqrt().where(lowest < highest, 1.0))
    no_atoms = scale.new_zeros(4, 0, len(scale))
    limits = torch.stack([by_pixel(low), by_pixel(high)])
    signed = torch.ones_like(scale, dtype=torch.bool)
    return ColumnTransform(by_pixel(mean), scale, by_pixel(whole), signed, *no_atoms, limits=limits)  # type: ignore[misc]


def _tails(rows: Tensor, whole: Tensor, least_gain: float) -> Tensor | None:
    """The origins and knees that make columns more nearly Gaussian, by at least this many nats a row."""
    tails = rows.new_zeros(2, rows.shape[1])
    if rows.shape[1] > _MOST_COLUMNS_DRAWN_IN:
        return None
    for column, values in enumerate(rows[:2000].T):
        distinct, counts = values.unique(return_counts=True)
        if len(distinct) < _LEAST_DISTINCT:
            continue
        # A pile of equal values would reward any knee for being sharp.
        values = distinct.repeat_interleave(counts.clamp(max=max(1, len(values) // 50)))
        quartiles = values[[len(values) // 4, len(values) // 2, -len(values) // 4]]
        knees = ((quartiles[2] - quartiles[0]) * values.new_tensor(_KNEES)).clamp(min=float(whole[column]))
        options = torch.cartesian_prod(torch.stack([values[0], quartiles[1]]), knees).T
        stretches = (values[:, None] - options[0]).hypot(options[1])
        gains = (values.std() / drawn_in(values[:, None], options).std(0)).log() - stretches.log().mean(0)
        best, few = options[:, gains.argmax()], max(5, len(distinct) // 100)
        positions = drawn_in(distinct, best)
        # Beyond a wide gap lies a cluster and not a tail, and drawing it in would blur it.
        if gains.max() > least_gain and positions[few:-few].diff().max() < positions.std() / 2:
            tails[:, column] = best
    if tails[1].any():
        tails[1, in_linear_relation(rows)] = 0
    return tails if tails[1].any() else None


def in_linear_relation(rows: Tensor) -> Tensor:
    """Which columns are a linear function of the others, which only a linear transform preserves."""
    if len(rows) <= 2 * rows.shape[1]:
        return torch.zeros_like(rows[0], dtype=torch.bool)
    standard = ((rows - rows.mean(0)) / rows.std(0)).where(rows.amin(0) < rows.amax(0), 0)
    variances, axes = torch.linalg.eigh(standard.T @ standard / len(rows))
    return axes[:, variances < 1e-9].square().sum(1) > 1e-6


def _is_bounded(column: Tensor, ends: Tensor) -> Tensor:
    """For each end, whether the data stops there abruptly, or just short of 1 or 100 as a share does."""
    ordered, count = column.sort().values, len(column)
    edge = max(5, count // 50)
    if count < _LEAST_DISTINCT:
        return torch.zeros_like(ends, dtype=torch.bool)
    spans = torch.stack([ordered[edge] - ordered[0], ordered[-1] - ordered[-1 - edge]])
    bounded = spans <= 2.5 * edge / count * (ordered[-1] - ordered[0])
    bounded[1] |= (ends[0] >= 0) & any(0.8 * top < ends[1] <= top for top in (1, 100))
    return bounded


def _atoms(column: Tensor, novelty: Tensor) -> tuple[Tensor, Tensor]:
    """The values that recur far more than the others do, rising, and their shares.

    Args:
        novelty: For each row, 1 over the number of rows that equal it.
    """
    distinct, index, counts = column.unique(return_inverse=True, return_counts=True)
    # Rounding or repeated rows make every value recur, which marks none as special.
    usual = float(counts.median()) if len(distinct) > _MOST_ATOMS else 0.0
    # One repeated row is a point, and not a value that its columns take with other rows.
    shared = index.bincount(novelty) >= _LEAST_ATOM_SHARE * novelty.sum()
    large = counts >= _LEAST_POINT_SHARE * len(column)
    counts *= (shared | large) & (counts >= max(_LEAST_ATOM_ROWS, 5 * usual)) & (len(distinct) > 1)
    top = counts.topk(min(_MOST_ATOMS, int(counts.count_nonzero()))).indices.sort().values
    return distinct[top], counts[top].double() / len(column)


def _spread(column: Tensor, atoms: Tensor, shares: Tensor) -> Tensor:
    """Turn a column's values into positions, in place; return its atoms' widths and the ends of what they catch."""
    # A normal density peaks at 1 / (2.5 deviations), so a cell is about as dense as the rest of its column.
    widths = 2.5 * column.std() * shares
    pushes = torch.cat([widths.new_zeros(1), widths.cumsum(0)])
    below, through = (torch.bucketize(column.contiguous(), atoms, right=right) for right in (False, True))
    empty = below[below == through].bincount(minlength=len(atoms) + 1) == 0
    column += (pushes[below] + pushes[through]) / 2

    starts, ends = atoms + pushes[:-1], atoms + pushes[1:]
    beyond = atoms.new_full((1,), torch.inf)
    borders = torch.cat([-beyond, (ends[:-1] + starts[1:]) / 2, beyond])
    return torch.stack([widths, borders[:-1].where(empty[:-1], starts), borders[1:].where(empty[1:], ends)])
