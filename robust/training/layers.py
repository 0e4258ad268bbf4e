"""Layers shared by the compact networks. They keep channels last, where CPUs are quickest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Conv(nn.Module):
    """A size-keeping convolution of (batch, frames, positions, channels).

    The kernel is stored as a matrix, which is what the Muon optimiser takes.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: tuple[int, int] = (3, 3), dilation: tuple[int, int] = (1, 1)
    ) -> None:
        super().__init__()
        self.kernel, self.dilation = kernel, dilation
        fan_in = inputs * kernel[0] * kernel[1]
        self.weight = nn.Parameter(torch.randn(outputs, fan_in) / (2 * fan_in) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.view(len(self.bias), *self.kernel, -1).permute(0, 3, 1, 2)
        padding = [step * (size // 2) for step, size in zip(self.dilation, self.kernel, strict=True)]
        y = F.conv2d(x.permute(0, 3, 1, 2), weight, self.bias, padding=padding, dilation=self.dilation)
        return y.permute(0, 2, 3, 1)


class FrameBlock(nn.Module):
    """A residual dilated convolution over (batch, frames, width)."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        # As an image one row high. oneDNN works along rows, and takes twice as long over a column.
        self.conv = Conv(width, width, (1, 3), (1, dilation))
        self.mix = nn.Linear(width, width)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.mix(F.silu(self.conv(self.norm(h).unsqueeze(1)).squeeze(1)))


def frame_blocks(width: int, dilations: list[int]) -> nn.Sequential:
    return nn.Sequential(*(FrameBlock(width, dilation) for dilation in dilations))
