"""What stage 2 asks of a network, and the `paper` size's answer: NCSN++ with a table of phone spectra."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robust.defenses.networks.ncsnpp import NCSNpp
from robust.defenses.phones import Phone, phones_by_duration
from robust.defenses.sde import Network
from robust.defenses.spectrogram import BINS


class Refiner(nn.Module, ABC):
    activations_per_sample: int
    """About how many values one call keeps for its gradient, for each sample of audio."""

    @abstractmethod
    def lay_out(self, phones: Sequence[Phone], frames: int, hop: int) -> Tensor:
        """The index of the phone at each frame."""

    @abstractmethod
    def conditioned_on(self, y: Tensor, phones: Tensor) -> Network:
        """The function that the sampler calls, given stage 1's spectrogram and the phones."""


class ScoreRefiner(Refiner):
    table: Tensor  # row 0 is for frames without a phone, and stays zero

    def __init__(self, labels: Sequence[str], width: int = 128) -> None:
        super().__init__()
        self.labels = ("unknown", *labels)
        self.activations_per_sample = 160 * width
        self.score: nn.Module = NCSNpp(width)
        self.register_buffer("table", torch.zeros(len(self.labels), BINS))

    def lay_out(self, phones: Sequence[Phone], frames: int, hop: int) -> Tensor:
        return phones_by_duration(phones, self.labels, frames, hop)

    def conditioned_on(self, y: Tensor, phones: Tensor) -> Network:
        spectra = self.table[phones].unsqueeze(1).to(y.dtype)

        def score(x: Tensor, t: float | Tensor) -> Tensor:
            times = t if isinstance(t, Tensor) else x.new_full((len(x),), t)
            return self.score(x.mT, y.mT, spectra.mT, times).mT

        return score
