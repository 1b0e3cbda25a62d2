"""``fit`` against a tuned, hand-written flow-matching loop."""

import math
import time
from itertools import pairwise

import torch
from torch import Tensor, nn

from driftline.bench.quality import copy_share, two_sample_accuracy
from driftline.bench.report import Report, Row
from driftline.errors import InputError
from driftline.flow.sampling import sample_batches
from driftline.tensors import flat
from driftline.training.fit import fit

_MOST_HELD_OUT = 8000


def run(data: Tensor, seed: int, quick: bool) -> Report:
    distinct = flat(data).double().unique(dim=0)
    if len(distinct) < 60:
        raise InputError(f"the data has {len(distinct)} distinct rows; this benchmark needs 60 or more")
    distinct = distinct[torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))]
    count = min(500 if quick else _MOST_HELD_OUT, len(distinct) // 3)
    held_out, training = distinct[:count], distinct[count:]

    def scored(source: str, seconds: float | str, samples: Tensor) -> Row:
        accuracy, copies = two_sample_accuracy(samples, held_out), copy_share(samples, training)
        return {"samples from": source, "seconds": seconds, "two-sample accuracy": accuracy, "copies": copies}

    rows = []
    for seconds in [0.3] if quick else [6, 30]:
        model = fit(training, seconds=seconds, seed=seed, progress=False)
        rows.append(scored("driftline", seconds, torch.cat(list(sample_batches(model, count, seed=seed)))))
        rows.append(scored("flow matching", seconds, _flow_matching(training, seconds, count, seed)))
    rows.append(scored("real rows", "", training[:count]) | {"copies": copy_share(held_out, training)})
    method = (
        f"{len(training):,} distinct rows to fit and {count:,} held out. Accuracy is that of a 15-nearest-neighbour "
        "vote between samples and held-out rows, so 0.5 is perfect. A copy is three times closer to one training row "
        "than to any other; only the excess over real rows counts."
    )
    return Report("Fitting", method, rows)


def _flow_matching(data: Tensor, seconds: float, count: int, seed: int) -> Tensor:
    """Straight paths, a 4 × 128 network, batches of 512, and Adam at 0.01 with cosine decay."""
    torch.manual_seed(seed)
    centre, scale, dimension = data.mean(0), data.std(0).clamp(min=1e-300), data.shape[1]
    points = ((data - centre) / scale).float()
    hidden = [part for fan in (dimension + 1, 128, 128, 128) for part in (nn.Linear(fan, 128), nn.SiLU())]
    network = nn.Sequential(*hidden, nn.Linear(128, dimension))
    optimiser = torch.optim.Adam(network.parameters(), fused=True)

    def velocity(x: Tensor, t: Tensor) -> Tensor:
        return network(torch.cat([x, t.expand(len(x), 1)], dim=1))

    start = time.monotonic()
    while (used := (time.monotonic() - start) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * used))
        clean, noise, t = (
            points[torch.randint(len(points), (512,))],
            torch.randn(512, dimension),
            torch.rand(512, 1),
        )
        optimiser.zero_grad()
        (velocity(noise.lerp(clean, t), t) - (clean - noise)).square().mean().backward()
        optimiser.step()

    with torch.no_grad():
        x = torch.randn(count, dimension)
        for t, t_next in pairwise(torch.linspace(0, 1, 101)):
            x = x + (t_next - t) * velocity(x + (t_next - t) / 2 * velocity(x, t), (t + t_next) / 2)
    return x * scale + centre
