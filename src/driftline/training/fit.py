"""``fit``: from data to a trained model."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from driftline.data.schema import rows_and_schema
from driftline.data.transform import ColumnTransform
from driftline.errors import InputError, positive_number, whole_number
from driftline.models.base import Model
from driftline.models.neural import Fitted
from driftline.moments import Moments
from driftline.nets.mlp import MLP
from driftline.nets.parameterisation import SmoothedNoise
from driftline.noise import Family
from driftline.noise.standard import check_family
from driftline.progress import progress_bar
from driftline.random import resolve_seed
from driftline.tensors import Points, result_dtype
from driftline.training.holdout import HeldOutCheck, split
from driftline.training.objective import Objective, Rows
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
    noise: Family = Model.noise,
    loss: Literal["denoiser", "drift"] | None = None,
    times: Distribution | Callable[[Tensor], Tensor] | None = None,
    weighting: Callable[[Tensor], Tensor] | None = None,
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
        noise: Any family; it acts on the standardised data.
        loss: Whose squared error to minimise. The default is the denoiser's, if that determines the flow.
        times: The distribution of ``t``: a torch distribution with an ``icdf``, or a quantile function.
        weighting: The weight of that error, as a function of ``t``.
        progress: Whether to show a bar on standard error. By default, only in a terminal or a notebook.
    """
    check_family(noise)
    if loss not in (None, "denoiser", "drift"):
        raise InputError(f'loss is {loss!r}; choose "denoiser" or "drift"')
    if loss == "denoiser" and not noise.affine:
        raise InputError('loss is "denoiser", which does not determine the flow of this noise; use "drift"')
    deadline = None if seconds is None else monotonic() + positive_number(seconds, "seconds")
    if steps is not None:
        steps = whole_number(steps, "steps", least=1)
    budget = Budget(DEFAULT_STEPS if steps is None and seconds is None else steps, deadline)
    network_seed, noise_seed = map(int, np.random.SeedSequence(resolve_seed(seed)).generate_state(2))
    values, schema = rows_and_schema(data)
    event_shape = tuple(values.shape[1:])

    with torch.inference_mode(False), torch.enable_grad():
        transform, middles, lengths = ColumnTransform.of(values.detach())
        if not transform.scale.isfinite().all():
            raise InputError("data has values so large that their squares overflow; rescale it")
        rows = Rows(middles, lengths, torch.Generator(values.device).manual_seed(noise_seed))
        moments, recipe = _survey(rows, noise, event_shape)
        objective = Objective(
            noise,
            loss == "drift" or not noise.affine,
            times.icdf if isinstance(times, Distribution) else times or recipe.times,
            weighting,
            recipe.smoothing,
            event_shape,
            np.random.default_rng(noise_seed),
        )
        network = MLP(recipe.architecture, moments, network_seed).to(values.device)
        summary = {"steps": 0, "kept_step": 0, "held_out": 0, "stopped_early": False}
        if transform.scale.any():
            with progress_bar("fitting", progress) as report:
                summary = _train(network, rows, objective, recipe, budget, report)

    model = Fitted(
        network,
        SmoothedNoise(recipe.smoothing),
        event_shape,
        moments,
        recipe.scales,
        transform,
        result_dtype(values),
        {"rows": len(values)} | summary,
        noise,
    )
    model.schema = schema
    return model


def _survey(rows: Rows, noise: Family, event_shape: tuple[int, ...]) -> tuple[Moments, Recipe]:
    points = rows.clean(slice(None))
    moments = Moments.of_points(points)
    return moments, Recipe.of(points, moments, noise, event_shape)


def _train(
    network: MLP, rows: Rows, objective: Objective, recipe: Recipe, budget: Budget, report: Callable[[float], None]
) -> dict[str, int]:
    """Leave the best weights in ``network``, and say what was done."""
    training, held_out = split(rows)
    check, optimiser = HeldOutCheck(rows, held_out, objective, network), AveragedAdam(network)
    began, next_check = monotonic(), 10
    while (used := budget.used(optimiser.steps, began)) < 1 and not check.overfitting:
        drawn = torch.randint(
            len(training), (recipe.batch_size // 2,), generator=rows.generator, device=training.device
        )
        loss = objective.losses(network, objective.examples(rows.clean(training[drawn]))).mean()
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
