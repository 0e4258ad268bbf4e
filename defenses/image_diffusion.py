"""Diffusion purification of a spectrogram image in [-1, 1], and what its purifiers share."""

from abc import abstractmethod
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from robust.defenses.checkpoints import COMPACT
from robust.defenses.networks.image import ImageDenoiser
from robust.defenses.purifier import Purifier
from robust.errors import InputError
from robust.noise import Noise
from robust.weights import load_weights

MAX_CALLS = 4
LOW, HIGH = -100.0, 38.22  # the decibels that become -1 and 1


def to_image(power: Tensor) -> Tensor:
    return 2 * (10 * (power + 10 ** (LOW / 10)).log10() - LOW) / (HIGH - LOW) - 1


def to_power(image: Tensor) -> Tensor:
    return 10 ** (((image + 1) / 2 * (HIGH - LOW) + LOW) / 10)


class ImagePurifier(Purifier):
    NAME: ClassVar[str]
    NETWORK: ClassVar[dict[str, Any]]
    SCHEDULE_STEPS: ClassVar[int]
    TRAINED_STEPS: ClassVar[int]

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.network = ImageDenoiser(**settings)
        alpha_bars = (1 - torch.linspace(1e-4, 0.02, self.SCHEDULE_STEPS, dtype=torch.float64)).cumprod(0)
        # After n steps, the image over √ᾱ is the clean one plus noise of levels[n].
        self.levels = [0.0, *(1 / alpha_bars - 1).sqrt().tolist()]

    @classmethod
    def load(cls, folder: str | None = None) -> Self:
        path = Path(folder or COMPACT) / f"{cls.NAME}.safetensors"
        if not path.is_file():
            raise InputError(f"{path}: no such weights file; `train --model {cls.NAME}` makes one")
        return load_weights(path, cls)

    @abstractmethod
    def image(self, audio: Tensor) -> Tensor:
        """(batch, frames, bins) of (batch, samples)."""

    def diffuse(self, image: Tensor, steps: int, noise: Noise) -> Tensor:
        """Noise to a step, and take DDPM steps back: each one, or MAX_CALLS strides if there are more."""
        calls = min(steps, MAX_CALLS)
        levels = [self.levels[ceil(steps * left / calls)] for left in range(calls, -1, -1)]
        x = image + levels[0] * noise.like(image, f"image {steps}")
        for call, (level, lower) in enumerate(pairwise(levels)):
            removed = 1 - (lower / level) ** 2
            x = x - removed * level * self.network(x, x.new_full((len(x),), level))
            if lower:
                x = x + lower * removed**0.5 * noise.like(x, f"image {steps} {call}")
        return x
