"""Our own small speaker encoder, which stands in for verifiers that a protection cannot see."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robust.encoders.encoder import Encoder, without_padding
from robust.errors import InputError
from robust.layers import Conv, frame_blocks
from robust.spectra import mel_power
from robust.weights import load_weights

WEIGHTS = Path(__file__).parent / "weights" / "standin.safetensors"
BANDS = 80
FLOOR = 1e-7


def folded(x: Tensor, frames: int, bands: int) -> Tensor:
    """Move neighbours in (batch, frames, bands, channels) into the channels."""
    x = x[:, : x.shape[1] // frames * frames].unflatten(2, (-1, bands)).unflatten(1, (-1, frames))
    return x.transpose(2, 3).flatten(3)


class StandIn(Encoder):
    """Like most verifiers and unlike GE2E, it hears log mel bands less their mean over time."""

    name = "standin"
    takes_bfloat16 = True

    def __init__(self, channels: int, width: int, dilations: list[int], size: int) -> None:
        super().__init__()
        self.stem, self.fine = Conv(4, channels), Conv(channels, channels)
        self.coarse = Conv(2 * channels, channels)
        self.gather = nn.Linear(BANDS // 4 * channels, width)
        self.blocks = frame_blocks(width, dilations)
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU())
        self.head = nn.Linear(4 * width, size)
        self.centre = nn.BatchNorm1d(size, affine=False)

    @classmethod
    def load(cls, folder: str | None = None) -> "StandIn":
        path = Path(folder, WEIGHTS.name) if folder else WEIGHTS
        if not path.is_file():
            raise InputError(f"standin={folder}: has no {WEIGHTS.name}; `train --model encoder` makes one")
        return load_weights(path, lambda settings: cls(**settings))

    def forward(self, rows: Sequence[Tensor]) -> Tensor:
        return without_padding(self.embed, rows)

    def embed(self, audio: Tensor) -> Tensor:
        with torch.autocast(audio.device.type, enabled=False):
            bands = (mel_power(audio, BANDS) + FLOOR).log()
        x = folded(0.4 * (bands - bands.mean(1, keepdim=True)).unsqueeze(3), 2, 2)
        x = self.stem(x.to(self.head.weight.dtype))
        x = self.coarse(folded(F.silu(x + self.fine(F.silu(x))), 1, 2))
        frames = self.widen(self.blocks(self.gather(F.silu(x).flatten(2))))
        mean = frames.mean(1)
        spread = ((frames - mean.unsqueeze(1)).square().mean(1) + 1e-4).sqrt()
        return self.centre(self.head(torch.cat([mean, spread], 1)).to(audio.dtype))
