"""The exact denoiser's peak memory on large data."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from driftline.bench.report import Report, Row
from driftline.models.empirical import Empirical


def run(seed: int, quick: bool) -> Report:
    if sys.platform != "linux":
        return Report("Memory", "Not measured: this needs Linux's /proc.", [])
    count, batch = 20_000 if quick else 1_000_000, 4096
    rows: list[Row] = [
        {
            "data": f"{count} × {dimension}",
            "batch": batch,
            "MB beyond the data": round(peak_megabytes(count, dimension, batch, seed)),
            "MB of the full matrix": round(4 * count * batch / 1e6),
        }
        for dimension in (2, 64)
    ]
    method = "Growth of a fresh process's peak resident memory, over building the model and calls at t = 1 and 0.01."
    return Report("Memory", method, rows)


def peak_megabytes(count: int, dimension: int, batch: int, seed: int, gradient: bool = False) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, count, dimension, batch, seed, gradient).result()


def _measure(count: int, dimension: int, batch: int, seed: int, gradient: bool) -> float:
    torch.manual_seed(seed)
    data, x = torch.randn(count, dimension), torch.randn(batch, dimension, requires_grad=gradient)
    before = _megabytes("VmRSS")
    model = Empirical(data)
    for t in (1.0, 0.01):
        denoised = model.denoise(x, t)
        if gradient:
            denoised.sum().backward()
    return _megabytes("VmHWM") - before


def _megabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6
