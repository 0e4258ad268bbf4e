"""PhonePuRe's first stage: add a little noise to the waveform, then take DDPM steps back."""

from itertools import accumulate
from math import sqrt
from operator import mul

import torch
from torch import Tensor, nn

from robust.defenses.purifier import Purifier
from robust.defenses.sampling import run_steps
from robust.noise import Noise

BETAS = [1e-4 + (0.02 - 1e-4) * n / 199 for n in range(200)]
ALPHA_BARS = list(accumulate((1 - beta for beta in BETAS), mul))


class WaveformDiffusion(Purifier):
    """`network(x, n)` predicts the noise in (batch, samples) at the steps n, one for each row."""

    def __init__(self, network: nn.Module, steps: int = 3, kept_steps: int = 3) -> None:
        super().__init__()
        self.network, self.steps, self.kept_steps = network, steps, kept_steps

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        def reverse_step(x: Tensor, index: int) -> Tensor:
            n = self.steps - 1 - index
            predicted = self.network(x, torch.full((len(x),), n, device=x.device))
            x = x.sub(predicted, alpha=BETAS[n] / sqrt(1 - ALPHA_BARS[n])) / sqrt(1 - BETAS[n])
            if n == 0:
                return x
            variance = BETAS[n] * (1 - ALPHA_BARS[n - 1]) / (1 - ALPHA_BARS[n])
            return x.add(noise.like(x, f"reverse {n}"), alpha=sqrt(variance))

        alpha_bar = ALPHA_BARS[self.steps - 1]
        noised = (sqrt(alpha_bar) * audio).add(noise.like(audio, "forward"), alpha=sqrt(1 - alpha_bar))
        return run_steps(reverse_step, noised, self.steps, self.kept_steps)
