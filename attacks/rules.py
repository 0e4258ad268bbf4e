"""Update rules. Each moves (clips, samples) of perturbation, measured in budgets, against a gradient."""

from typing import Protocol

import torch
from torch import Tensor


class Rule(Protocol):
    def __init__(self, start: Tensor, eps: float, steps: int) -> None:
        """`start` is standard normal noise."""

    def perturbation(self) -> Tensor:
        """Values in [-1, 1]."""

    def update(self, gradient: Tensor, step: int) -> None:
        """Follow the gradient of the loss with respect to the audio."""


class SignedMomentum:
    """Signed steps along an average of normalised gradients, shrinking as they go."""

    FIRST_STEP, LAST_STEP, MOMENTUM = 0.5, 0.04, 0.8

    def __init__(self, start: Tensor, eps: float, steps: int) -> None:
        # At the clean clip itself, similarity is at its peak and has no gradient.
        self.position = (0.1 * start).clamp(-1, 1)
        self.velocity = torch.zeros_like(start)
        self.sizes = torch.linspace(self.FIRST_STEP, self.LAST_STEP, steps).tolist()

    def perturbation(self) -> Tensor:
        return self.position

    def update(self, gradient: Tensor, step: int) -> None:
        self.velocity = self.MOMENTUM * self.velocity + gradient / gradient.abs().sum(1, keepdim=True)
        self.position = (self.position - self.sizes[step] * self.velocity.sign()).clamp(-1, 1)


class TanhAdam:
    """AttackVC's rule, as the De-AntiFake paper sets it: Adam on w, where d = eps·tanh(w)."""

    def __init__(self, start: Tensor, eps: float, steps: int) -> None:
        self.w, self.eps = start.clone(), eps
        self.adam = torch.optim.Adam([self.w], lr=0.1)

    def perturbation(self) -> Tensor:
        return self.w.tanh()

    def update(self, gradient: Tensor, step: int) -> None:
        self.w.grad = gradient * self.eps * (1 - self.w.tanh() ** 2)
        self.adam.step()
