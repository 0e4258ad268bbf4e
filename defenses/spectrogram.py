"""The compressed complex spectrogram that stage 2 works on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.spectra import istft, power, stft

BINS = 256
FLOOR = 1e-8  # the square root has no gradient at zero


@dataclass(frozen=True)
class Spectrogram:
    """Each coefficient keeps its phase and gets the magnitude scale·|X|^0.5."""

    size: int = 512
    hop: int = 256
    window_power: float = 0.5
    scale: float = 0.33
    frame_multiple: int = 1

    def window(self, like: Tensor) -> Tensor:
        return torch.hann_window(self.size, dtype=like.dtype, device=like.device) ** self.window_power

    def frames(self, samples: int) -> int:
        return 1 + samples // self.hop

    def analyse(self, audio: Tensor) -> Tensor:
        """The plain spectrum, (batch, 2, frames, BINS). A Nyquist bin beyond those is dropped."""
        return stft(audio, self.window(audio), self.hop)[..., :BINS]

    def synthesise(self, planes: Tensor, samples: int) -> Tensor:
        return istft(F.pad(planes, (0, self.size // 2 + 1 - BINS)), self.window(planes), self.hop, samples)

    def encode(self, audio: Tensor) -> Tensor:
        planes = self.analyse(audio)
        return planes * (self.scale * (power(planes) + FLOOR).rsqrt().sqrt()).unsqueeze(1)

    def decode(self, planes: Tensor, samples: int) -> Tensor:
        return self.synthesise(
            planes * ((power(planes) + FLOOR).sqrt() / self.scale**2).unsqueeze(1), samples
        )
