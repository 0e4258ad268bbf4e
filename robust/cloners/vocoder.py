"""A source-filter vocoder: pulses and noise, each shaped by a mel envelope."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.audio import RATE
from robust.spectra import MEL_HOP, MEL_WINDOW, istft, mel_filters, power, stft

BANDS = 80
MEL_FLOOR = 1e-7


def pulse_train(log_hz: Tensor, samples: int) -> Tensor:
    """Equal harmonics up to the Nyquist frequency, with the power of unit noise."""
    size = log_hz.shape[1] * MEL_HOP + 1
    contour = F.pad(log_hz[:, None], (0, 1), "replicate")
    hz = F.interpolate(contour, size, mode="linear", align_corners=True)[:, 0, :samples].exp()
    half_phase = (math.pi * (((hz.double() / RATE).cumsum(1) + 0.5) % 1 - 0.5)).float()
    half_phase = torch.where(half_phase.abs() < 1e-6, 1e-6, half_phase)
    harmonics = (RATE / 2 / hz).floor()
    return (torch.sin((2 * harmonics + 1) * half_phase) / half_phase.sin() - 1) / (2 * harmonics).sqrt()


def resulting_mel(envelopes: Tensor, source_mels: Tensor) -> Tensor:
    """The log-mel that rendering would give, without rendering."""
    return ((envelopes.exp() * source_mels).sum(1) + MEL_FLOOR).log()


class Vocoder:
    """The two sources of one batch of utterances. Envelopes are (batch, 2, frames, BANDS) of log power."""

    def __init__(self, log_hz: Tensor, noise: Tensor) -> None:
        self.samples = noise.shape[1]
        self.window = torch.hann_window(MEL_WINDOW, device=noise.device)
        sources = (pulse_train(log_hz, self.samples), noise)
        self.spectra = torch.stack([stft(s, self.window, MEL_HOP, "constant") for s in sources], 1)
        self.filters = mel_filters(BANDS, MEL_WINDOW, noise.device)
        self.gain = self.window.square().sum() * self.filters.sum(0).mean()

    def source_mels(self) -> Tensor:
        return (power(self.spectra.flatten(0, 1)) @ self.filters / self.gain).unflatten(0, (-1, 2))

    def render(self, envelopes: Tensor) -> Tensor:
        to_bins = self.filters.T / self.filters.sum(1).clamp_min(1e-8)
        amplitudes = ((envelopes / 2).exp() @ to_bins) * self.gain.rsqrt()
        return istft((self.spectra * amplitudes.unsqueeze(2)).sum(1), self.window, MEL_HOP, self.samples)
