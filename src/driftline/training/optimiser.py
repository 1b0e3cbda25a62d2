"""Adam, with a running average of the weights."""

import copy

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class AveragedAdam:
    """Built on torch's functional Adam, since the class spends two seconds importing the compiler.

    Attributes:
        average: The network with its weights averaged over roughly the last twentieth of the steps.
    """

    def __init__(self, network: nn.Module) -> None:
        self.average = copy.deepcopy(network).requires_grad_(False)
        self.steps = 0
        self._weights: list[Tensor] = list(network.parameters())
        self._averages = list(self.average.parameters())
        self._first, self._second = ([torch.zeros_like(w) for w in self._weights] for _ in range(2))
        self._counts = [weight.new_zeros(()) for weight in self._weights]

    def step(self, loss: Tensor, learning_rate: float) -> None:
        gradients = list(torch.autograd.grad(loss, self._weights))
        self.steps += 1
        with torch.no_grad():
            adam(
                self._weights,
                gradients,
                self._first,
                self._second,
                [],
                self._counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=learning_rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
            for average, weight in zip(self._averages, self._weights, strict=True):
                average.lerp_(weight, 20 / (self.steps + 19))
