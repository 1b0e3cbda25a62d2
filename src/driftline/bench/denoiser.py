"""The exact denoiser against fused attention and a plain matrix product."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from driftline.bench.report import Report, Row, median_seconds
from driftline.models.empirical import Empirical
from driftline.synthetic import clusters

# Points, dimension and batch: a map, small digits, Fashion-MNIST and CIFAR-10.
SHAPES = [(20_000, 2, 4096), (1797, 64, 4096), (60_000, 784, 256), (50_000, 3072, 128)]
TIMES = [10.0, 1.0, 0.1]


def run(seed: int, quick: bool) -> Report:
    rows = []
    for count, dimension, batch in SHAPES:
        data = clusters(count // 50 if quick else count, dimension, seed)
        model, generator = Empirical(data), torch.Generator().manual_seed(seed)
        for t in TIMES:
            clean = data[torch.randint(len(data), (batch,), generator=generator)]
            x = clean + t * torch.randn(batch, dimension, generator=generator)
            case: Row = {"data": f"{len(data)} × {dimension}", "batch": batch, "t": t}
            rows.append(case | _compare(model, x, t, budget=0.0 if quick else 1.5))
    method = "Median seconds a call, in float32. Errors are the largest against float64, over 128 rows."
    return Report("Exact denoiser", method, rows)


def _compare(model: Empirical, x: Tensor, t: float, budget: float) -> Row:
    data = model.data
    bias = data.square().sum(1) / (-2 * t**2)

    def attention() -> Tensor:
        queries, keys, mask = x[None, None], data[None, None], bias[None, None, None]
        return scaled_dot_product_attention(queries, keys, keys, attn_mask=mask, scale=t**-2)[0, 0]

    def ours() -> Tensor:
        return model.denoise(x, t)

    def matmul() -> Tensor:
        return torch.addmm(bias, x, data.T, alpha=t**-2).softmax(1) @ data

    seconds = median_seconds({"driftline": ours, "attention": attention, "matmul": matmul}, budget)
    wide = data.double()
    truth = (torch.cdist(x[:128].double(), wide).square() / (-2 * t**2)).softmax(1) @ wide
    return {
        **seconds,
        "speed-up": min(seconds["attention"], seconds["matmul"]) / seconds["driftline"],
        "error": float((ours()[:128] - truth).abs().max()),
        "attention's": float((attention()[:128] - truth).abs().max()),
    }
