"""A purifier of your own: robust-voice adaptive --purifier examples/own_purifier.py:NoisyGate"""

import torch
from torch import Tensor

from robust.defenses.purifier import Purifier
from robust.noise import Noise


class NoisyGate(Purifier):
    """Adds noise, and keeps the parts of the spectrum that stand above it."""

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        # Take all randomness from `noise`, so that draws can be replayed.
        noisy = audio + 0.01 * noise.like(audio, "dither")
        window = torch.hann_window(512, device=audio.device)
        spectrum = torch.stft(noisy, 512, window=window, return_complex=True)
        power = spectrum.abs().square()
        return torch.istft(spectrum * power / (power + 0.1), 512, window=window, length=audio.shape[1])
