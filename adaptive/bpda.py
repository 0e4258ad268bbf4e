"""Backward-pass differentiable approximation (Athalye et al., ICML 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robust.corpus import Clip
from robust.defenses.purifier import Purifier
from robust.noise import Noise


class BPDA(Purifier):
    """The whole purifier forward, and the identity backward."""

    def __init__(self, purifier: Purifier) -> None:
        super().__init__()
        self.purifier = purifier

    @property
    def bytes_per_sample(self) -> int:
        return self.purifier.bytes_per_sample

    def guides(self, clips: Sequence[Clip]) -> list[Tensor]:
        return self.purifier.guides(clips)

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        with torch.no_grad():
            purified = self.purifier(audio, guidance, noise)
        return purified + (audio - audio.detach())
