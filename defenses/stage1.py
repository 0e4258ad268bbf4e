"""PhonePuRe's first stage: add a little noise to the waveform, then take DDPM steps back."""

from itertools import accumulate
from math import sqrt
from operator import mul
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.defenses.purifier import Purifier
from robust.defenses.sampling import call_bytes, run_step, steps_that_fit
from robust.devices import working_memory
from robust.noise import Noise

BETAS = [1e-4 + (0.02 - 1e-4) * n / 199 for n in range(200)]
ALPHA_BARS = list(accumulate((1 - beta for beta in BETAS), mul))
KEPT_SHARE = 0.25  # of free memory; stage 2 needs the rest


def forward_noised(audio: Tensor, steps: int, noise: Noise) -> Tensor:
    alpha_bar = ALPHA_BARS[steps - 1]
    return (sqrt(alpha_bar) * audio).add(noise.like(audio, "forward"), alpha=sqrt(1 - alpha_bar))


class WaveformDiffusion(Purifier):
    """`network(x, n)` predicts the noise in (batch, samples) at the steps n, one for each row.

    With a `chunk`, the audio is cut into pieces of that many samples, which do not hear each other.
    """

    def __init__(self, network: Any, steps: int = 3, chunk: int | None = None, kept_steps: int = 3) -> None:
        super().__init__()
        self.network, self.steps, self.chunk, self.kept_steps = network, steps, chunk, kept_steps

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        samples = audio.shape[1]
        chunk = self.chunk or samples
        x = forward_noised(F.pad(audio, (0, -samples % chunk)), self.steps, noise)
        per_sample = call_bytes(self.network, self.network.activations_per_sample)
        kept = min(self.kept_steps, steps_that_fit(per_sample * x.numel(), KEPT_SHARE, x.device))
        at_once = max(1, working_memory(x.device) // (per_sample * chunk))
        for n in reversed(range(self.steps)):
            predicted = [
                run_step(self.network, part, torch.full((len(part),), n, device=x.device), keep=n < kept)
                for part in x.reshape(-1, chunk).split(at_once)
            ]
            x = x.sub(torch.cat(predicted).view_as(x), alpha=BETAS[n] / sqrt(1 - ALPHA_BARS[n])) / sqrt(
                1 - BETAS[n]
            )
            if n > 0:
                variance = BETAS[n] * (1 - ALPHA_BARS[n - 1]) / (1 - ALPHA_BARS[n])
                x = x.add(noise.like(x, f"reverse {n}"), alpha=sqrt(variance))
        return x[:, :samples]
