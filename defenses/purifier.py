"""What every purifier offers."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from robust.audio import check_audio
from robust.corpus import Clip
from robust.noise import Noise


class Purifier(nn.Module, ABC):
    """A pure function of audio, guidance and replayable noise."""

    def guide(self, clip: Clip) -> Tensor:
        """What `forward` needs to know about a clip, found once: for PhonePuRe, its phones."""
        return torch.empty(0)

    @abstractmethod
    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        """Purify (batch, samples), with a row of guidance for each."""

    def draws(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        """Purify one clip once for each of the noise's seeds."""
        count = len(noise.seeds)
        return self(audio.expand(count, -1), guidance.to(audio.device).expand(count, *guidance.shape), noise)

    @torch.no_grad()
    def purify(self, clip: Clip, seed: int = 0) -> Clip:
        """One draw, with noise that no optimiser has seen."""
        check_audio(clip.audio, clip)
        audio = clip.audio.to(next(self.parameters(), clip.audio).device)
        return clip.with_audio(
            self.draws(audio, self.guide(clip), Noise.for_scoring(seed, clip.name, [0]))[0].cpu()
        )
