"""What an impostor does with a recording: purify it, or not, and clone the voice."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from robust.batching import batch_samples, batches
from robust.cloners.converter import Converter
from robust.corpus import Clip
from robust.defenses.phonepure import PhonePuRe
from robust.experiments.content import Content
from robust.noise import Noise

PURIFIERS = ("none", "stage1", "phonepure")


class Attempt(NamedTuple):
    purifier: str
    draw: int
    reference: Tensor
    clone: Tensor


class Impostor:
    """Purifies in float32, with noise that no optimiser has seen."""

    def __init__(self, purifier: PhonePuRe, cloner: Converter, draws: int, seed: int) -> None:
        self.purifier, self.cloner, self.draws, self.seed = purifier.to(cloner.device), cloner, draws, seed

    @torch.no_grad()
    def attempts(self, clip: Clip, guidance: Tensor, content: Content) -> Iterator[Attempt]:
        device = self.cloner.device
        longer = max(len(clip.audio), len(content.clip.audio))
        limit = batch_samples(device, self.purifier.bytes_per_sample // 8)  # no activations are kept
        for draws in batches(range(self.draws), lambda _: 2 * longer, limit):
            noise = Noise.for_scoring(self.seed, clip.name, draws)
            first = self.purifier.stage1.draws(clip.audio.to(device), guidance, noise)
            second = self.purifier.stage2(first, guidance.to(device).expand(len(draws), -1), noise)
            tries = [("none", 0, clip.audio)] if draws[0] == 0 else []
            for name, purified in (("stage1", first), ("phonepure", second)):
                tries += [(name, draw, audio) for draw, audio in zip(draws, purified.cpu(), strict=True)]
            clones = self.cloner.clone([audio for _, _, audio in tries], content.clip.audio, content.phones)
            yield from (Attempt(*attempt, clone) for attempt, clone in zip(tries, clones, strict=True))
