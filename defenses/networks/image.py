"""The `compact` network of the purifiers that treat a spectrogram as an image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robust.layers import Conv


class ImageDenoiser(nn.Module):
    """Finds the unit noise in (batch, frames, bins) whose noise has a given level in each row."""

    def __init__(self, bins: int, patch: int, channels: int, dilations: list[int]) -> None:
        super().__init__()
        self.patch, self.stem = patch, Conv(patch, channels)
        self.position = nn.Parameter(torch.zeros(1, bins // patch, channels))
        self.read_level = nn.Sequential(nn.Linear(1, channels), nn.SiLU(), nn.Linear(channels, 2 * channels))
        self.blocks = nn.ModuleList(Conv(channels, channels, dilation=dilation) for dilation in dilations)
        self.head = Conv(channels, patch)

    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        dtype = self.position.dtype
        scale, shift = self.read_level(level.log().view(-1, 1, 1, 1).to(dtype) + 2).chunk(2, 3)
        hidden = self.stem((4 * image).unflatten(2, (-1, self.patch)).to(dtype)) + self.position
        for block in self.blocks:
            hidden = hidden + block(F.silu(hidden * (1 + scale) + shift))
        return self.head(F.silu(hidden)).flatten(2).to(image.dtype)
