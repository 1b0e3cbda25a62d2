"""The map between a user's columns and the working space of a fitted model."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from driftline.tensors import fixed_subset, flat, result_dtype, row_groups

_MOST_ATOMS = 16
_LEAST_ATOM_ROWS = 8
_LEAST_ATOM_SHARE = 0.01
_LEAST_POINT_SHARE = 0.04
_MOST_ROWS_SEARCHED = 10_000


class Cells(NamedTuple):
    """Data in a model's working space.

    Attributes:
        lengths: Of each value's cell, 0 for a continuous value; ``None`` if every column is continuous.
        log_volume: ``(batch,)``, what turns a working log density into the data's log likelihood. It is minus
            infinity for a row that the model can never give.
    """

    middles: Tensor
    lengths: Tensor | None
    log_volume: Tensor


@dataclass(frozen=True)
class ColumnTransform:
    """Makes each column continuous and standard, and restores its nature on the way back.

    A flow cannot put mass on a single value, so a value that must recur is given an interval, its *cell*.
    Each whole number has one of length 1. An *atom*, a value that many rows share, has one in proportion to
    its share, which pushes the larger values up. The result, the value's *position*, is then standardised.

    Attributes:
        centre: ``(n,)``, the mean position; ``scale`` is the positions' deviation.
        whole: ``(n,)``, whether the column holds only whole numbers; ``signed``, whether any is negative.
        atoms: ``(k, n)``, rising; ``widths`` is the length that each adds, 0 for padding.
        catch_low: ``(k, n)``. Positions from here to ``catch_high`` become the atom: its cell, and any
            neighbouring stretch that holds no data.
    """

    centre: Tensor
    scale: Tensor
    whole: Tensor
    signed: Tensor
    atoms: Tensor
    widths: Tensor
    catch_low: Tensor
    catch_high: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> tuple[Self, Tensor, Tensor | None]:
        """Learn the transform of ``(count, *event)`` data.

        Returns:
            The transform, and the middle and the length of every value's cell in the working space, each
            ``(count, n)`` in float32. The lengths are ``None`` if every column is continuous already.
        """
        # Laid out by columns, which is how it is worked on.
        values = rows.new_empty(flat(rows).T.shape, dtype=torch.float64).T.copy_(flat(rows))
        lowest, highest = values.aminmax(dim=0)
        whole, varies = (values == values.round()).all(0), lowest < highest
        lengths = torch.empty_like(values, dtype=torch.float32).copy_(whole & varies)
        searched = values[fixed_subset(len(values), _MOST_ROWS_SEARCHED)]
        group = row_groups(searched)
        novelty = 1 / group.bincount()[group]

        found = {}
        for column in range(values.shape[1]):
            atoms, shares = _atoms(searched[:, column], novelty)
            if len(atoms):
                found[column] = _spread(values[:, column], lengths[:, column], atoms, shares)
        table = values.new_zeros((4, max((len(entry.T) for entry in found.values()), default=0), len(whole)))
        table[2] = torch.inf
        for column, entry in found.items():
            table[:, : entry.shape[1], column] = entry

        centre = values.mean(0).where(varies, lowest)
        variance = (values.sub_(centre).norm(dim=0) ** 2 + lengths.norm(dim=0).double() ** 2 / 12) / len(values)
        scale = variance.sqrt()
        divisor = scale.where(varies, 1.0)
        transform = cls(centre, scale, whole, lowest < 0, *table)
        middles = values.div_(divisor).float().contiguous()
        return transform, middles, lengths.div_(divisor.float()).contiguous() if lengths.any() else None

    def cells(self, data: Tensor) -> Cells:
        """The inverse of :meth:`restore`, for points ``(batch, *event)`` in the user's units."""
        values, varies = flat(data).double(), self.scale > 0
        position, lengths = values, (self.whole & varies).double().expand_as(values)
        for atom, width in zip(self.atoms, self.widths, strict=True):
            # Float32 data holds its atoms rounded.
            side = (flat(data) - atom.to(data.dtype) if data.is_floating_point() else values - atom).sign().double()
            position, lengths = position + width * (side + 1) / 2, lengths + width * (side == 0)
        scale = self.scale.where(varies, 1.0)
        middles = ((position - self.centre) / scale).masked_fill(~varies, 0)
        rounding = 4 * torch.finfo(result_dtype(data)).eps * values.abs() + 1e-9 * self.scale
        possible = ((self.restore(middles) - values).abs() <= rounding).all(1)
        log_volume = (lengths.masked_fill(lengths == 0, 1) / scale).log().sum(1).masked_fill(~possible, -torch.inf)
        discrete = bool((self.whole & varies).any()) or len(self.atoms) > 0
        return Cells(
            middles.reshape(data.shape), (lengths / scale).reshape(data.shape) if discrete else None, log_volume
        )

    def restore(self, x: Tensor) -> Tensor:
        """Working points ``(batch, *event)`` as float64 values in the user's units."""
        position = torch.addcmul(self.centre, flat(x).double(), self.scale)
        starts = self.atoms + self.widths.cumsum(0) - self.widths
        values = position
        for start, width in zip(starts, self.widths, strict=True):
            values = values - (position - start).clamp(min=0).minimum(width)
        for atom, low, high in zip(self.atoms, self.catch_low, self.catch_high, strict=True):
            values = atom.where((low <= position) & (position <= high), values)
        # Adding 0 turns -0 into 0. Reflecting, unlike clipping, makes no pile of zeros that the data lacks.
        values = (values.round() + 0.0).where(self.whole, values)
        return values.where(self.signed, values.abs()).reshape(x.shape)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**{name: tensor.to(device) for name, tensor in vars(self).items()})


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


def _spread(column: Tensor, lengths: Tensor, atoms: Tensor, shares: Tensor) -> Tensor:
    """Turn a column's values into positions and widen its cells, in place; return its rows of the table."""
    # A normal density peaks at 1 / (2.5 deviations), so a cell is about as dense as the rest of its column.
    widths = 2.5 * column.std() * shares
    pushes = torch.cat([widths.new_zeros(1), widths.cumsum(0)])
    below, through = (torch.bucketize(column, atoms, right=right) for right in (False, True))
    empty = below[below == through].bincount(minlength=len(atoms) + 1) == 0
    column += (pushes[below] + pushes[through]) / 2
    lengths += pushes[through] - pushes[below]

    starts, ends = atoms + pushes[:-1], atoms + pushes[1:]
    beyond = atoms.new_full((1,), torch.inf)
    borders = torch.cat([-beyond, (ends[:-1] + starts[1:]) / 2, beyond])
    return torch.stack([atoms, widths, borders[:-1].where(empty[:-1], starts), borders[1:].where(empty[1:], ends)])
