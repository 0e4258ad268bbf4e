"""Protecting a track of any length in short segments that fade into each other."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.attacks.budget import rms
from robust.audio import RATE, SILENT_LEVEL
from robust.corpus import Clip
from robust.defenses.aligners.sphinx import with_words
from robust.progress import Advance, ignore

SEGMENT = 4 * RATE  # so that any five seconds hold most of one
FADE = RATE // 20
HELD = 0.52  # a clone of an excerpt comes up to 0.15 nearer than the optimiser sees
USUAL_LEVEL = 0.055  # of the speech that the published budgets were set on


class Segments(NamedTuple):
    """Some segments of one track, which is to be saved at `rate`."""

    clips: list[Clip]
    settings: Settings
    aim: Clip | None
    rate: int


class Change(NamedTuple):
    """What to add to a segment, and the words that it was protected under."""

    added: Tensor
    words: str


def spans(samples: int) -> list[slice]:
    """Equal segments, each of which shares a fade with the next."""
    count = max(1, round(samples / SEGMENT))
    edges = [samples * index // count for index in range(count + 1)]
    return [slice(start, min(end + FADE, samples)) for start, end in pairwise(edges)]


def audible_spans(audio: Tensor) -> list[slice]:
    return [span for span in spans(len(audio)) if audio[span].std() >= SILENT_LEVEL]


def fades(span: slice, samples: int) -> Tensor:
    """Neighbours' weights add up to one, so their blend keeps the budget of each."""
    weights, ramp = torch.ones(span.stop - span.start), (torch.arange(FADE) + 0.5) / FADE
    if span.start:
        weights[:FADE] = ramp
    if span.stop < samples:
        weights[-FADE:] = 1 - ramp
    return weights


def blended(places: Sequence[slice], changes: Sequence[Change], samples: int) -> Tensor:
    total = torch.zeros(samples)
    for span, change in zip(places, changes, strict=True):
        total[span] += change.added * fades(span, samples)
    return total


def protect_segments(protector: Protector, segments: Segments, advance: Advance) -> list[Change]:
    """With no budget, a method searches its SNRs, or else keeps its own budget at the usual level."""
    settings = segments.settings
    searched = [] if settings.given_budgets else settings.recipe.searched_snrs
    attempts = [replace(settings, snr=snr) for snr in searched] or [settings]
    gains = [1 if attempts[0].given_budgets else to_usual_level(clip.audio) for clip in segments.clips]
    parts = [
        with_words(clip.with_audio((gain * clip.audio).clamp(-1, 1)))
        for clip, gain in zip(segments.clips, gains, strict=True)
    ]
    protected, left = dict[Clip, Tensor](), parts
    for index, attempt in enumerate(attempts):
        aims = [segments.aim] * len(left) if segments.aim else None
        done = list(
            protector.each_protected(left, attempt, aims, ignore if index else advance, segments.rate)
        )
        protected |= {part: each.clip.audio for part, each in zip(left, done, strict=True)}
        # Those that still sound like their owner go on to the next attempt.
        left = [part for part, each in zip(left, done, strict=True) if fmean(each.similarities[-5:]) > HELD]
        if not left:
            break
    return [
        Change((protected[part] - part.audio) / gain, part.text or "")
        for part, gain in zip(parts, gains, strict=True)
    ]


def to_usual_level(audio: Tensor) -> float:
    return min(USUAL_LEVEL / float(rms(audio)), 1 / float(audio.abs().max()))
