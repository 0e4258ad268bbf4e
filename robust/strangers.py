"""Choosing another speaker's clip, as a decoy or as the words for a clone."""

from collections.abc import Sequence

import torch

from robust.audio import RATE
from robust.corpus import Clip, demo_clips
from robust.errors import InputError
from robust.noise import generator_for
from robust.verifier import Verifier

CONTENT_SECONDS = (2.5, 8)


class Strangers:
    """A pool of clips. Names can mislead, so a stranger is also someone whom the verifier rejects."""

    def __init__(self, pool: Sequence[Clip], verifier: Verifier) -> None:
        self.pool, self.verifier = list(pool), verifier
        self.embeddings = verifier.embed([clip.audio for clip in pool])

    def of(self, clip: Clip) -> dict[Clip, float]:
        """Each stranger to `clip`, with their similarity."""
        scores = (self.embeddings @ self.verifier.embed([clip.audio])[0]).tolist()
        return {
            other: score
            for other, score in zip(self.pool, scores, strict=True)
            if not (other.speaker and other.speaker == clip.speaker) and score < self.verifier.threshold
        }

    def decoy(self, clip: Clip) -> Clip:
        """The least similar stranger."""
        strangers = self.of(clip)
        if not strangers:
            raise InputError(f"{clip}: every decoy is the same speaker; give --decoys with other voices")
        return min(strangers, key=strangers.__getitem__)

    def content(self, clip: Clip, seed: int, or_demo: bool) -> Clip:
        """A random stranger's clip, of sentence length if there is one."""
        strangers, (shortest, longest) = list(self.of(clip)), CONTENT_SECONDS
        if not strangers and or_demo:
            return Strangers(demo_clips(), self.verifier).content(clip, seed, or_demo=False)
        if not strangers:
            raise InputError(f"{clip}: all content is by the same speaker; give --content with other voices")
        choices = [
            other for other in strangers if shortest <= len(other.audio) / RATE <= longest
        ] or strangers
        return choices[
            int(torch.randint(len(choices), (), generator=generator_for("content", seed, clip.name)))
        ]
