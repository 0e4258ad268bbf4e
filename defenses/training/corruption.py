"""Synthetic damage for stage 2 to learn to undo. None of it comes from a speaker encoder."""

import torch
from torch import Tensor

from robust.augment import smooth_field, uniform
from robust.defenses.spectrogram import BINS, Spectrogram

CLEAN_SHARE = 0.22


def unit_level(audio: Tensor) -> Tensor:
    return audio / audio.std(1, keepdim=True).clamp_min(1e-8)


def corrupt(speech: Tensor) -> Tensor:
    """Add a random mix of coloured noise, passing blobs, a filtered copy of the voice and another voice."""
    rows, samples = speech.shape
    spectrogram = Spectrogram()
    size = (spectrogram.frames(samples), BINS)

    def field(frames_per_knot: int, knots: int) -> Tensor:
        """Finer at low frequencies, as hearing is."""
        warp = (torch.linspace(0, 1, BINS) ** 0.6 * (BINS - 1)).long()
        return smooth_field(rows, (size[0] // frames_per_knot + 1, knots), size)[:, None, :, warp]

    def amount(high: float) -> Tensor:
        return uniform(0, high, rows, 1, 1, 1)

    def part(planes: Tensor, chance: float) -> Tensor:
        level = planes.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-8)
        return planes * (amount(1) * (amount(1) < chance) / level)

    tilt = (1 + torch.arange(BINS) / 12) ** -amount(1.2)
    texture = amount(1.3) * field(3, 48) + amount(0.8) * field(8, 20) + amount(0.8) * field(size[0] + 1, 16)
    voice = spectrogram.analyse(speech)
    whitened = voice * (voice.square().sum(1, keepdim=True) + 0.01) ** -amount(0.5)
    planes = (
        part(torch.randn(rows, 2, *size) * tilt * texture.exp(), 1)
        + 1.3 * part(whitened * (field(3, 48) + field(12, 24)), 0.8)
        + 0.5 * part(voice.roll(1, 0), 0.1)
    )
    damage = unit_level(spectrogram.synthesise(planes, samples))
    # A bounded perturbation spends its whole budget at most samples.
    squashed = unit_level(torch.tanh(damage * uniform(-1.5, 2, rows, 1).exp()))
    level = 0.005 * 5.5 ** torch.rand(rows, 1)
    return speech + squashed * level * (torch.rand(rows, 1) > CLEAN_SHARE)
