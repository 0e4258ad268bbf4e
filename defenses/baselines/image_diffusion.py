"""Diffusion on a spectrogram image in [-1, 1], which WavePurifier and DualPure share, and its training."""

from abc import abstractmethod
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robust.defenses.phonepure.weights import COMPACT
from robust.defenses.purifier import Purifier
from robust.errors import InputError
from robust.noise import Noise
from robust.storage import load_weights, save_weights
from robust.training.data import Spool, excerpt, recolour
from robust.training.layers import Conv
from robust.training.loop import Quick, fit, mixed_precision

MAX_CALLS = 4
LOW, HIGH = -100.0, 38.22  # the decibels that become -1 and 1
STEPS, BATCH, SAMPLES = 2000, 12, 16384  # of training


class ImageDenoiser(nn.Module):
    """Finds the unit noise in (batch, frames, bins) whose noise has a given level in each row."""

    def __init__(self, bins: int, patch: int, channels: int, dilations: list[int]) -> None:
        super().__init__()
        self.patch, self.stem = patch, Conv(patch, channels)
        self.position = nn.Parameter(torch.zeros(1, bins // patch, channels))
        self.read_level = nn.Sequential(nn.Linear(1, channels), nn.SiLU(), nn.Linear(channels, 2 * channels))
        self.blocks = nn.ModuleList(
            Conv(channels, channels, dilation=(dilation, 1)) for dilation in dilations
        )
        self.head = Conv(channels, patch)

    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        dtype = self.position.dtype
        scale, shift = self.read_level(level.log().view(-1, 1, 1, 1).to(dtype) + 2).chunk(2, 3)
        hidden = self.stem((4 * image).unflatten(2, (-1, self.patch)).to(dtype)) + self.position
        for block in self.blocks:
            hidden = hidden + block(F.silu(hidden * (1 + scale) + shift))
        return self.head(F.silu(hidden)).flatten(2).to(image.dtype)


def to_image(power: Tensor) -> Tensor:
    return 2 * (10 * (power + 10 ** (LOW / 10)).log10() - LOW) / (HIGH - LOW) - 1


def to_power(image: Tensor) -> Tensor:
    return 10 ** (((image + 1) / 2 * (HIGH - LOW) + LOW) / 10)


class ImagePurifier(Purifier):
    NAME: ClassVar[str]
    NETWORK: ClassVar[dict[str, Any]]
    SCHEDULE_STEPS: ClassVar[int]
    TRAINED_STEPS: ClassVar[int]
    bytes_per_sample = 6000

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


def train_image_purifier(
    kind: type[ImagePurifier], clips: Spool, out: Path, steps: int | None, seed: int, device: torch.device
) -> None:
    torch.manual_seed(seed)
    purifier = kind(kind.NETWORK).to(device)

    def batch_loss() -> Tensor:
        speech = torch.stack([excerpt(clip.audio, SAMPLES)[0] for clip in clips.pick(BATCH)])
        image = purifier.image(recolour(speech).to(device))
        level = torch.tensor(purifier.levels)[1 + torch.randint(kind.TRAINED_STEPS, (BATCH,))].to(device)
        noise = torch.randn(image.shape).to(device)
        with mixed_precision(device):
            return (purifier.network(image + level[:, None, None] * noise, level) - noise).square().mean()

    fit(Quick(purifier, 4e-3), batch_loss, steps or STEPS, seed, out / "checkpoints" / f"{kind.NAME}.pt")
    save_weights(out / f"{kind.NAME}.safetensors", purifier, kind.NETWORK)
