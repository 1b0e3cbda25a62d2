"""``fit``: from data to a trained model."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import numpy as np
import torch

from driftline.data.schema import rows_and_schema
from driftline.data.transform import ColumnTransform
from driftline.errors import InputError, positive_number, whole_number
from driftline.models.neural import Fitted
from driftline.moments import Moments
from driftline.nets.mlp import MLP
from driftline.nets.parameterisation import SmoothedNoise
from driftline.progress import progress_bar
from driftline.random import resolve_seed
from driftline.tensors import Points, result_dtype
from driftline.training.holdout import HeldOutCheck, split
from driftline.training.objective import Rows
from driftline.training.optimiser import AveragedAdam
from driftline.training.recipe import Recipe

DEFAULT_STEPS = 8000
_WARM_UP_STEPS = 50


@dataclass(frozen=True)
class Budget:
    """A limit on steps, on the clock, or on both."""

    steps: int | None
    deadline: float | None

    def used(self, steps: int, since: float) -> float:
        """The fraction spent after this many steps, of a run that began at the time ``since``."""
        by_steps = steps / self.steps if self.steps else 0.0
        if self.deadline is None:
            return by_steps
        return max(by_steps, (monotonic() - since) / max(self.deadline - since, 1e-9))


def fit(
    data: Points,
    *,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
) -> Fitted:
    """Train a denoiser on ``data``, on the data's device, with every setting derived from the data.

    Some rows are held out, the weights that do best on them are kept, and the fit ends early if the network
    starts to memorise the others.

    Args:
        data: ``(count, *event)``, or a numeric data frame.
        seconds: The time that this call may take.
        steps: The most gradient steps; 8,000 if there is no other budget. With ``steps`` alone, the same seed
            gives the same model.
        progress: Whether to show a bar on standard error. By default, only in a terminal or a notebook.
    """
    deadline = None if seconds is None else monotonic() + positive_number(seconds, "seconds")
    if steps is not None:
        steps = whole_number(steps, "steps", least=1)
    budget = Budget(DEFAULT_STEPS if steps is None and seconds is None else steps, deadline)
    network_seed, noise_seed = map(int, np.random.SeedSequence(resolve_seed(seed)).generate_state(2))
    values, schema = rows_and_schema(data)

    with torch.inference_mode(False), torch.enable_grad():
        transform, middles, lengths = ColumnTransform.of(values.detach())
        if not transform.scale.isfinite().all():
            raise InputError("data has values so large that their squares overflow; rescale it")
        rows = Rows(middles, lengths, torch.Generator(values.device).manual_seed(noise_seed))
        moments, recipe = _survey(rows)
        network = MLP(recipe.architecture, moments, network_seed).to(values.device)
        summary = {"steps": 0, "kept_step": 0, "held_out": 0, "stopped_early": False}
        if transform.scale.any():
            with progress_bar("fitting", progress) as report:
                summary = _train(network, rows, recipe, budget, report)

    model = Fitted(
        network,
        SmoothedNoise(recipe.smoothing),
        tuple(values.shape[1:]),
        moments,
        recipe.scales,
        transform,
        result_dtype(values),
        {"rows": len(values)} | summary,
    )
    model.schema = schema
    return model


def _survey(rows: Rows) -> tuple[Moments, Recipe]:
    points = rows.clean(slice(None))
    moments = Moments.of_points(points)
    return moments, Recipe.of(points, moments)


def _train(network: MLP, rows: Rows, recipe: Recipe, budget: Budget, report: Callable[[float], None]) -> dict[str, int]:
    """Leave the best weights in ``network``, and say what was done."""
    training, held_out = split(rows)
    check, optimiser = HeldOutCheck(rows, held_out, recipe, network), AveragedAdam(network)
    began, next_check = monotonic(), 10
    while (used := budget.used(optimiser.steps, began)) < 1 and not check.overfitting:
        drawn = torch.randint(
            len(training), (recipe.batch_size // 2,), generator=rows.generator, device=training.device
        )
        loss = rows.examples(training[drawn], recipe).losses(network).mean()
        optimiser.step(loss, recipe.learning_rate * min(1, (optimiser.steps + 1) / _WARM_UP_STEPS) * (1 - used))
        report(used)
        if optimiser.steps >= next_check:
            if not loss.isfinite():
                raise InputError("training diverged; look for extreme values in data, or try another seed")
            check.update(optimiser.average, optimiser.steps)
            next_check = optimiser.steps + max(10, optimiser.steps // 8)
    stopped_early = check.overfitting
    check.update(optimiser.average, optimiser.steps, annealed=not stopped_early)
    network.load_state_dict(check.best_weights)
    return {
        "steps": optimiser.steps,
        "kept_step": check.best_step,
        "held_out": len(held_out),
        "stopped_early": stopped_early,
    }
