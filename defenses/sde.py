"""Stage 2's Ornstein-Uhlenbeck SDE, dx = γ(y − x)dt + g(t)dw, and its sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp, log, sqrt

from torch import Tensor

from robust.noise import Noise

Network = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class SDE:
    gamma: float = 1.5
    sigma_min: float = 0.05
    sigma_max: float = 0.5

    def sigma(self, t: float) -> float:
        """The spread of x at time t around its mean, y + exp(−γt)(x₀ − y)."""
        growth = log(self.sigma_max / self.sigma_min)
        return self.sigma_min * sqrt(
            (exp(2 * growth * t) - exp(-2 * self.gamma * t)) * growth / (self.gamma + growth)
        )

    def noise_level(self, t: float) -> float:
        """The state y + (x − y)·exp(γt) is x₀ plus noise of this size."""
        return self.sigma(t) * exp(self.gamma * t)


def add_complex_noise(x: Tensor, size: float, noise: Noise, slot: str) -> Tensor:
    """Real and imaginary parts each carry half of the variance."""
    return x.add(noise.like(x, slot), alpha=size * sqrt(0.5))


@dataclass(frozen=True)
class AncestralSampler:
    """Steps by the SDE's exact Gaussian transition towards a predicted x₀, so a few steps are enough.

    Its state is x₀ plus noise, and `network(state, noise_level)` predicts x₀.
    """

    steps: int
    end_time: float
    sde: SDE = SDE()

    def level(self, index: int) -> float:
        return self.sde.noise_level(1 - (1 - self.end_time) * index / max(1, self.steps - 1))

    def start(self, y: Tensor, noise: Noise) -> Tensor:
        return add_complex_noise(y, self.level(0), noise, "prior")

    def step(self, network: Network, state: Tensor, index: int, noise: Noise) -> Tensor:
        clean = network(state, self.level(index))
        if index == self.steps - 1:
            return clean
        level = self.level(index + 1)
        retained = (level / self.level(index)) ** 2
        return add_complex_noise(
            clean.lerp(state, retained), level * sqrt(1 - retained), noise, f"step {index}"
        )
