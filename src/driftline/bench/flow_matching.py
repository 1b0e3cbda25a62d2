"""The hand-written training loop that ``fit`` is measured against."""

import math
import time
from itertools import pairwise

import torch
from torch import Tensor, nn

# Widths, and learning rates.
SETTINGS = [(64, 0.01), (128, 0.01), (128, 0.003), (256, 0.003)]


def flow_matching(data: Tensor, seconds: float, count: int, seed: int, width: int, rate: float) -> Tensor:
    """Straight paths, four hidden layers, batches of 512, and Adam with cosine decay."""
    torch.manual_seed(seed)
    centre, scale, dimension = data.mean(0), data.std(0), data.shape[1]
    points = ((data - centre) / scale).nan_to_num(0, 0, 0).float()
    hidden = [part for fan in (dimension + 1, width, width, width) for part in (nn.Linear(fan, width), nn.SiLU())]
    network = nn.Sequential(*hidden, nn.Linear(width, dimension))
    optimiser = torch.optim.Adam(network.parameters(), fused=True)

    def velocity(x: Tensor, t: Tensor) -> Tensor:
        return network(torch.cat([x, t.expand(len(x), 1)], dim=1))

    start = time.monotonic()
    while (used := (time.monotonic() - start) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = rate / 2 * (1 + math.cos(math.pi * used))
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
