"""The fastest ``x @ weight.T + bias`` that torch has."""

import torch
from torch import Tensor

from driftline.tensors import is_tracked


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # torch sends float32 products to MKL, which runs at half of oneDNN's speed on AMD processors.
    # oneDNN's operator has no derivatives.
    available = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if available and not any(is_tracked(tensor) for tensor in (x, weight, bias) if tensor is not None):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)
