"""Cutting a clip into parts that keep their share of its transcript."""

from dataclasses import replace
from functools import cached_property

from robust.audio import MAX_SECONDS, RATE
from robust.corpus import Clip
from robust.defenses.aligners.sphinx import TimedWord, timed_words


class Cutter:
    """A part has no words, and so will be recognised, unless the transcript fits the whole clip."""

    def __init__(self, clip: Clip) -> None:
        self.clip = clip

    @cached_property
    def words(self) -> list[TimedWord]:
        # A longer recording's transcript is seldom word for word, and one slip would shift all the rest.
        clip = self.clip
        return timed_words(clip.audio, clip.text) if clip.text and clip.samples <= MAX_SECONDS * RATE else []

    def part(self, span: slice) -> Clip:
        clip = self.clip
        if span.start == 0 and span.stop >= clip.samples:
            return clip
        # A word that is cut short may not fit what is left of it, and the part would then get no phones.
        said = [w.text for w in self.words if span.start <= w.start * RATE and w.end * RATE <= span.stop]
        name = f"{clip.name} at {span.start}"
        return replace(clip, name=name, audio=clip.audio[span].clone(), text=" ".join(said) or None)
