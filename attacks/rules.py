"""Update rules. Each moves one clip's position, a perturbation measured in budgets, against a gradient."""

from typing import Protocol

import torch
from torch import Tensor

from robust.attacks.budget import Allowance


class Rule(Protocol):
    position: Tensor

    def __init__(self, start: Tensor, allowance: Allowance, steps: int) -> None:
        """`start` is standard normal noise."""

    def update(self, gradient: Tensor, step: int) -> None:
        """Follow the gradient of the loss with respect to the position."""


class Momentum:
    """Steepest steps along an average of normalised gradients, shrinking as they go.

    The steps add up beyond the budget, so that one noisy draw does not undo what many have agreed on.
    """

    FIRST_STEP, LAST_STEP, MOMENTUM, REACH = 0.85, 0.2, 0.65, 2.5

    def __init__(self, start: Tensor, allowance: Allowance, steps: int) -> None:
        # At the clean clip itself, similarity is at its peak and has no gradient.
        self.allowance, self.position = allowance, allowance.project(0.1 * start)
        self.velocity, self.total = torch.zeros_like(start), self.position
        self.sizes = torch.linspace(self.FIRST_STEP, self.LAST_STEP, steps).tolist()

    def update(self, gradient: Tensor, step: int) -> None:
        self.velocity = self.MOMENTUM * self.velocity + gradient / gradient.abs().mean()
        move = self.sizes[step] * self.allowance.steepest(self.velocity)
        self.total = self.REACH * self.allowance.project((self.total - move) / self.REACH)
        self.position = self.allowance.project(self.total)


class TanhAdam:
    """AttackVC's rule, as the De-AntiFake paper sets it: Adam on w, where the position is tanh(w)."""

    def __init__(self, start: Tensor, allowance: Allowance, steps: int) -> None:
        self.w, self.position = start.clone(), start.tanh()
        self.adam = torch.optim.Adam([self.w], lr=self.rate(steps))

    def rate(self, steps: int) -> float:
        return 0.1

    def update(self, gradient: Tensor, step: int) -> None:
        self.w.grad = gradient * (1 - self.position**2)
        self.adam.step()
        self.position = self.w.tanh()
