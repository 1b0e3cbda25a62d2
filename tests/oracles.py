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


class Logistic(dl.noise.ScaleFamily):
    """A user's own family."""

    def sample(self, rng, shape):
        return rng.logistic(size=shape)

    def standard_log_density(self, u):
        return -u - 2 * torch.nn.functional.softplus(-u)


class Bent(dl.noise.Family):
    """``y = t · sinh(k u) / k`` with ``k = t / (1 + t)``, whose drift is not affine in ``y``."""

    def sample(self, rng, shape):
        return rng.standard_normal(shape)

    def at(self, u, t):
        t = t[:, None]
        return (1 + t) * (u * t / (1 + t)).sinh()

    def standard(self, y, t):
        t = t[:, None]
        return (y / (1 + t)).asinh() * (1 + t) / t

    def log_density(self, y, t):
        u, t = self.standard(y, t), t[:, None]
        return (-(u**2 + np.log(2 * np.pi)) / 2 - (t * (u * t / (1 + t)).cosh()).log()).sum(1)

    def drift(self, y, t):
        u, t = self.standard(y, t), t[:, None]
        return ((y + u * (u * t / (1 + t)).cosh()) / (1 + t)).to(y.dtype)


def _scaled(law):
    return lambda y, t: law.cdf(y / t)


# Each family, with the CDF of its noise on the line.
FAMILIES = {
    "gaussian": (dl.noise.Gaussian(), _scaled(stats.norm)),
    "laplace": (dl.noise.Laplace(), _scaled(stats.laplace)),
    "student": (dl.noise.StudentT(3), _scaled(stats.t(3))),
    "uniform": (dl.noise.Uniform(), _scaled(stats.uniform(-1, 2))),
    "logistic": (Logistic(), _scaled(stats.logistic)),
    "moving": (
        dl.noise.LocationScale(dl.noise.Laplace(), lambda t: t / (1 + t), lambda t: t + t**2 / 4),
        lambda y, t: stats.laplace.cdf(y, t / (1 + t), t + t**2 / 4),
    ),
    "bent": (Bent(), lambda y, t: stats.norm.cdf(np.arcsinh(y / (1 + t)) * (1 + t) / t)),
}


class KnownNetwork(torch.nn.Module):
    """The ideal network for data ``N(mean, deviation² I)``, written in a convention's own terms."""

    def __init__(self, prediction, mix, mean=0.3, deviation=0.4):
        super().__init__()
        self.prediction, self.mix, self.calls = prediction, mix, 0
        self.law = torch.nn.Parameter(f64([mean, deviation]))

    def forward(self, x, timestep, shift=0.0):
        self.calls += 1
        a, b = (part.reshape(-1, *[1] * (x.ndim - 1)) for part in self.mix(timestep))
        mean, variance = self.law[0] + shift, self.law[1] ** 2
        offset = (x - a * mean) / (a**2 * variance + b**2)
        data, noise = mean + a * variance * offset, b * offset
        return {"noise": noise, "sample": data, "v": a * noise - b * data, "flow": noise - data}[self.prediction]


def gaussian_flow(x, start, end, mean=0.3, deviation=0.4):
    return mean + (x - mean) * np.hypot(deviation, end) / np.hypot(deviation, start)


def discrete_mix(alphas_cumprod):
    """The weights of data and noise at a fractional timestep."""
    logs = (1 / alphas_cumprod.double() - 1).log() / 2

    def mix(timestep):
        below = timestep.detach().floor().long().clamp(max=len(logs) - 2)
        sigma = logs[below].lerp(logs[below + 1], timestep.double() - below).exp()
        return (1 + sigma**2).rsqrt(), sigma * (1 + sigma**2).rsqrt()

    return mix
