"""A calibrated solver, and its file."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from driftline import storage
from driftline.identity import Identity
from driftline.solvers.bands import Bands
from driftline.solvers.table import Table


@dataclass(frozen=True, eq=False)
class Calibrated:
    """What ``calibrate`` returns, to pass as ``solver=``.

    Attributes:
        error: The mean, over trajectories that it was not fitted to, of the endpoint's root-mean-square error.
        stock_error: The same for the default solver with as many calls.
        table: ``None`` where nothing clearly beat the default solver, which then runs.
    """

    calls: int
    error: float
    stock_error: float
    made_for: Identity
    table: Table | None = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which ``load_solver`` opens."""
        settings = {name: getattr(self, name) for name in ("calls", "error", "stock_error")} | asdict(self.made_for)
        tensors = {}
        if (table := self.table) is not None:
            bands = table.bands
            tensors = storage.grouped(
                table={"times": table.times, "weights": table.weights},
                bands={"centre": bands.centre, "index": bands.index.short(), "pattern": bands.pattern},
                turns={str(axis): turn for axis, turn in bands.turns.items()},
            )
        storage.write_solver(Path(path), storage.State(settings, tensors))


def load_solver(path: str | os.PathLike[str]) -> Calibrated:
    """Open a file that ``Calibrated.save`` or ``driftline calibrate`` wrote."""
    state = storage.read_solver(Path(path))
    settings, table = state.settings, None
    if state.tensors:
        parts, turns = state.group("bands"), {int(axis): turn for axis, turn in sorted(state.group("turns").items())}
        bands = Bands(parts["centre"], turns, parts["index"].long(), parts["pattern"])
        table = Table(state.tensors["table.times"], state.tensors["table.weights"], bands)
    identity = Identity(settings["fingerprint"], tuple(settings["shape"]), settings["guidance"])
    return Calibrated(settings["calls"], settings["error"], settings["stock_error"], identity, table)
