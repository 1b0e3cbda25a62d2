"""Opening a saved model."""

import os
from pathlib import Path

import torch

from driftline import storage
from driftline.data.schema import Schema
from driftline.models.base import Model
from driftline.models.empirical import Empirical
from driftline.models.mixture import GaussianMixture
from driftline.models.neural import Fitted

_KINDS: dict[str, type[Model]] = {"empirical": Empirical, "mixture": GaussianMixture, "fitted": Fitted}


def load(path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> Model:
    """Open a folder that ``model.save`` or ``driftline fit`` wrote. No code from it is run."""
    folder = Path(path)
    state = storage.read(folder)
    try:
        model = _KINDS[state.settings["kind"]]._from_state(state)
        if state.settings["schema"] is not None:
            model.schema = Schema.from_settings(state.settings["schema"])
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise storage.damaged(folder, "its settings and tensors do not describe a model") from error
    return model if device is None else model.to(device)
