"""Answers that share no code with the library."""

import numpy as np
import torch
from scipy import optimize, special, stats

import driftline as dl


def f64(values):
    return torch.as_tensor(np.asarray(values, dtype=np.float64))


P = f64([[0, 0], [1, 0], [0, 2]])
B = f64([[-1], [1]])

# A mixture on the line: means, deviations and weights.
LINE = np.array([-1.0, 0.5, 2.0]), np.array([0.5, 0.7, 0.6]), np.array([0.3, 0.5, 0.2])


def line_mixture(shift=0.0):
    means, deviations, weights = LINE
    return dl.GaussianMixture(means[:, None] + shift, deviations[:, None, None] ** 2, weights)


def line_cdf(x, t):
    means, deviations, weights = LINE
    return stats.norm.cdf(np.asarray(x)[..., None], means, np.hypot(deviations, t)) @ weights


def line_flow(x, start, end):
    """In one dimension the flow is the map that preserves the CDF."""
    levels = line_cdf(np.ravel(x), start)
    return f64([[optimize.brentq(lambda y, p=p: line_cdf(y, end) - p, -1e3, 1e3, xtol=1e-15)] for p in levels])


def direct_sum(data, weights, x, t):
    """The posterior mean and the log density, in extended precision."""
    data, x = (values.double().numpy().astype(np.longdouble) for values in (data, x))
    t = np.broadcast_to(np.asarray(t, dtype=np.longdouble), len(x))[:, None]
    weights = np.ones(len(data)) if weights is None else np.asarray(weights, dtype=np.float64)
    data, weights = data[weights > 0], weights[weights > 0]
    exponents = np.stack([((data - row) ** 2).sum(1) for row in x]) / (-2 * t**2) + np.log(weights / weights.sum())
    peak = exponents.max(1, keepdims=True)
    relative = (exponents - peak).astype(np.float64)
    log_density = special.logsumexp(relative, 1) + (peak - x.shape[1] / 2 * np.log(2 * np.pi * t**2))[:, 0]
    return f64(special.softmax(relative, 1) @ data), f64(log_density)


class Spy(dl.Model):
    """Records the time and the dtype of every call to a model."""

    def __init__(self, model):
        self.model, self.times, self.dtypes = model, [], set()
        self.event_shape, self.dtype, self.device = model.event_shape, model.dtype, model.device
        self.singular = model.singular

    moments = property(lambda self: self.model.moments)
    scales = property(lambda self: self.model.scales)

    def _record(self, method, x, t):
        self.times.append(t)
        self.dtypes.add(x.dtype)
        return method(x, t)

    def _denoise(self, x, t):
        return self._record(self.model.denoise, x, t)

    def _drift(self, x, t):
        return self._record(self.model.drift, x, t)
