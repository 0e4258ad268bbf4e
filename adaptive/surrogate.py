"""Surrogate gradients (Lee and Kim, ICCV 2023): the real purifier forward, and a cheap one backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robust.corpus import Clip
from robust.defenses.purifier import Purifier, Wrapper, with_gradient_of
from robust.noise import Noise


class Surrogate(Wrapper):
    """Both get the same noise. The guidance is a length, the stand-in's, and the purifier's."""

    def __init__(self, purifier: Purifier, stand_in: Purifier) -> None:
        super().__init__(purifier)
        self.backward_through = stand_in
        self.cheap_lengths: dict[int, int] = {}

    def guides_and_problems(self, clips: Sequence[Clip]) -> list[tuple[Tensor, str | None]]:
        pairs = zip(
            self.backward_through.guides(clips), self.purifier.guides_and_problems(clips), strict=True
        )
        return [
            (torch.cat([torch.tensor([len(cheap)]), cheap.long(), real]), problem)
            for cheap, (real, problem) in pairs
        ]

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        if (samples := audio.shape[1]) not in self.cheap_lengths:
            self.cheap_lengths[samples] = int(guidance[0, 0])  # once: reading it stalls a GPU
        cheap, real = guidance[:, 1:].tensor_split([self.cheap_lengths[samples]], 1)
        with torch.no_grad():
            purified = self.purifier(audio, real, noise)
        return with_gradient_of(purified, self.backward_through(audio, cheap, noise))
