"""What every purifier offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from robust.audio import check_audio
from robust.corpus import Clip
from robust.noise import Noise


class Purifier(nn.Module, ABC):
    """A pure function of audio, guidance and replayable noise."""

    @property
    def bytes_per_sample(self) -> int:
        """The least memory that its gradient needs for a sample of audio, which sizes the batches."""
        return 0

    def guides(self, clips: Sequence[Clip]) -> list[Tensor]:
        """What `forward` needs to know about each clip, found once: for PhonePuRe, its phones."""
        return [torch.empty(0) for _ in clips]

    def guide(self, clip: Clip) -> Tensor:
        return self.guides([clip])[0]

    @abstractmethod
    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        """Purify (batch, samples), with a row of guidance for each."""

    def draws(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        """Purify one clip once for each of the noise's seeds."""
        count = len(noise.seeds)
        return self(audio.expand(count, -1), guidance.to(audio.device).expand(count, *guidance.shape), noise)

    @torch.no_grad()
    def purify(self, clips: Sequence[Clip], seed: int = 0) -> Iterator[Clip]:
        """One draw for each clip, with noise that no optimiser has seen."""
        for clip in clips:
            check_audio(clip.audio, clip)
        for clip, guidance in zip(clips, self.guides(clips), strict=True):
            audio = clip.audio.to(next(self.parameters(), clip.audio).device)
            yield clip.with_audio(
                self.draws(audio, guidance, Noise.for_scoring(seed, clip.name, [0]))[0].cpu()
            )
