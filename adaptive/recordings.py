"""Protecting a recording of any length, rate and channels, in overlapping segments."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.attacks.budget import ROUNDING, Budget, allowed_range, rms
from robust.audio import RATE, SILENT_LEVEL, resampled
from robust.batching import batches
from robust.corpus import Clip
from robust.defenses.aligners.sphinx import with_words
from robust.progress import Advance, ignore
from robust.recordings import Recording, Track

SEGMENT = 4 * RATE  # so that any five seconds hold most of one
FADE = RATE // 20
AT_ONCE = 60 * RATE
BLOCK = 1 << 20
DEFAULT_SNRS = (20.0, 17.0, 14.0, 11.0)
HELD = 0.52  # a clone of an excerpt comes up to 0.15 nearer than the optimiser sees
USUAL_LEVEL = 0.055  # of the speech that the published budgets were set on
UPSAMPLING_ROUNDS = 8


class Outcome(NamedTuple):
    words: str
    snr: float


def spans(samples: int) -> list[slice]:
    """Equal segments, each of which shares a fade with the next."""
    count = max(1, round(samples / SEGMENT))
    edges = [samples * index // count for index in range(count + 1)]
    return [slice(start, min(end + FADE, samples)) for start, end in pairwise(edges)]


def fades(span: slice, samples: int) -> Tensor:
    """Neighbours' weights add up to one, so their blend keeps the budget of each."""
    weights, ramp = torch.ones(span.stop - span.start), (torch.arange(FADE) + 0.5) / FADE
    if span.start:
        weights[:FADE] = ramp
    if span.stop < samples:
        weights[-FADE:] = 1 - ramp
    return weights


class RecordingProtector(NamedTuple):
    protector: Protector
    settings: Settings

    def protect(
        self, recording: Recording, tracks: list[Track], whole: Clip, aim: Clip | None, advance: Advance
    ) -> Outcome:
        """Change the channels in place. `whole` names them, and `advance` gets each step's samples."""
        words, noise = [], 0.0
        signal = energy(recording.channels.split(BLOCK))
        budget = next(iter(self.settings.given_budgets), None)
        for index, track in enumerate(tracks):
            clip = replace(whole, name=f"{whole.name} {index}" if index else whole.name, audio=track.audio)
            change = torch.zeros_like(track.audio)
            for span, said, added in self.segments(clip, track, recording.rate, aim, advance):
                change[span] += added * fades(span, len(change))
                words.append(said)
            noise += add(change, track, recording, budget)
        snr = float(10 * torch.tensor(signal / noise).log10())
        return Outcome(whole.text or " ".join(words), snr)

    def segments(
        self, clip: Clip, track: Track, rate: int, aim: Clip | None, advance: Advance
    ) -> Iterator[tuple[slice, str, Tensor]]:
        """Each segment that is not silent, its words and its perturbation."""
        places, settings = spans(clip.samples), self.settings
        if settings.eps:
            settings = replace(settings, eps=settings.eps / float(track.gains.abs().max()))
        # With no budget, our method searches for one, and the others keep theirs at the usual level.
        searching = not settings.given_budgets and settings.method == "adaptive"
        attempts = [replace(settings, snr=snr) for snr in DEFAULT_SNRS] if searching else [settings]
        audible = [span for span in places if clip.audio[span].std() >= SILENT_LEVEL]
        for group in batches(audible, lambda span: span.stop - span.start, AT_ONCE):
            gains = [1 if attempts[0].given_budgets else to_usual_level(clip.audio[span]) for span in group]
            parts = [
                replace(clip, name=f"{clip.name} at {span.start}", text=None) if len(places) > 1 else clip
                for span in group
            ]
            parts = [
                with_words(part.with_audio((gain * clip.audio[span]).clamp(-1, 1)))
                for part, span, gain in zip(parts, group, gains, strict=True)
            ]
            protected = self.until_held(parts, attempts, aim, advance, rate)
            for span, gain, part in zip(group, gains, parts, strict=True):
                yield span, part.text or "", (protected[part] - part.audio) / gain

    def until_held(
        self, parts: list[Clip], attempts: list[Settings], aim: Clip | None, advance: Advance, rate: int
    ) -> dict[Clip, Tensor]:
        """Parts that still sound like their owner go on to the next attempt."""
        protected: dict[Clip, Tensor] = {}
        for index, settings in enumerate(attempts):
            aims = [aim] * len(parts) if aim else None
            done = list(
                self.protector.each_protected(parts, settings, aims, ignore if index else advance, rate)
            )
            protected |= {part: each.clip.audio for part, each in zip(parts, done, strict=True)}
            parts = [
                part for part, each in zip(parts, done, strict=True) if fmean(each.similarities[-5:]) > HELD
            ]
            if not parts:
                break
        return protected


def to_usual_level(audio: Tensor) -> float:
    return min(USUAL_LEVEL / float(rms(audio)), 1 / float(audio.abs().max()))


def upsampled(change: Tensor, rate: int, frames: int, limit: float | None) -> Tensor:
    """Resampling overshoots a limit on samples. What clipping loses is put back, which adds hiss."""

    def fitted(signal: Tensor, length: int) -> Tensor:
        return F.pad(signal, (0, length - len(signal)))

    result = fitted(resampled(change, RATE, rate), frames)
    if limit and rate > RATE:
        for _ in range(UPSAMPLING_ROUNDS):
            lost = change - fitted(resampled(result.clamp_(-limit, limit), rate, RATE), len(change))
            result += fitted(resampled(lost, RATE, rate), frames)
    return result


def add(change: Tensor, track: Track, recording: Recording, budget: Budget | None) -> float:
    """Add a track's perturbation to its channels, within the budget as saved. Returns the energy added."""
    channels, gains = recording.channels, track.gains
    eps = budget.amount if budget and budget.kind == "eps" else None
    change = upsampled(change, recording.rate, len(channels), eps and eps / float(gains.abs().max()))
    if budget and budget.kind == "snr":
        signal = energy(block[:, gains != 0] for block in channels.split(BLOCK))
        room = (
            signal * 10 ** (-budget.amount / 10) / (energy(change.split(BLOCK)) * float(gains.square().sum()))
        )
        change *= min(1, ROUNDING * room**0.5)
    peak, added = max(1, *(abs(float(end)) for end in channels.aminmax())), 0.0
    for block, part in zip(channels.split(BLOCK), change.split(BLOCK), strict=True):
        protected = (block + part[:, None] * gains).clamp(*allowed_range(block, eps or 2 * peak, peak))
        added += energy([protected - block])
        block.copy_(protected)
    return added


def energy(blocks: Iterable[Tensor]) -> float:
    return sum(float(block.double().square().sum()) for block in blocks)
