"""A recording while `protect` works on it: cut into tasks, and put together from their results."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from math import log10
from pathlib import Path

from robust.adaptive.channels import add, energy_of
from robust.adaptive.segments import Change, Segments, audible_spans, blended
from robust.adaptive.settings import Settings
from robust.batching import batches
from robust.corpus import Clip
from robust.defenses.aligners.cutting import Cutter
from robust.experiments.audit import Excerpt, excerpt_spans
from robust.layouts import speaker_of
from robust.recordings import Recording


class OpenRecording:
    def __init__(self, name: str, path: Path, text: str | None, settings: Settings, aim: Clip | None) -> None:
        self.name, self.text, self.settings, self.aim = name, text, settings, aim
        self.recording = Recording(path)
        self.tracks = self.recording.tracks()
        self.spans = [audible_spans(track.audio) for track in self.tracks]
        words = text if len(self.tracks) == 1 else None  # a transcript does not say which voice said what
        self.cutters = [
            Cutter(Clip(f"{name} {index}" if index else name, track.audio, speaker_of(name), words, path))
            for index, track in enumerate(self.tracks)
        ]

    def segments(self, task_samples: int) -> list[Segments]:
        tasks = []
        for track, cutter, spans in zip(self.tracks, self.cutters, self.spans, strict=True):
            eps = self.settings.eps and self.settings.eps / float(track.gains.abs().max())
            for group in batches(map(cutter.part, spans), lambda part: part.samples, task_samples):
                tasks.append(Segments(group, replace(self.settings, eps=eps), self.aim, self.recording.rate))
        return tasks

    def apply(self, changes: Sequence[Change]) -> float:
        """Add the changes, one for each of the `segments`' clips. Returns the SNR."""
        signal, noise, remaining = energy_of(self.recording), 0.0, iter(changes)
        budget = next(iter(self.settings.given_budgets), None)
        for track, cutter, spans in zip(self.tracks, self.cutters, self.spans, strict=True):
            own = list(islice(remaining, len(spans)))
            noise += add(blended(spans, own, len(track.audio)), track, self.recording, budget)
            if own and len(own[0].added) == len(track.audio):
                cutter.clip = replace(cutter.clip, text=own[0].words)  # or they would be recognised twice
        self.text = self.text or " ".join(change.words for change in changes)
        return 10 * log10(signal / noise)

    def excerpts(self) -> list[Excerpt]:
        """Of the tracks as the channels hold them now."""
        return [
            Excerpt(cutter.part(span), heard[span].clone())
            for track, cutter in zip(self.tracks, self.cutters, strict=True)
            for heard in [self.recording.heard(track)]
            for span in excerpt_spans(track.audio)
        ]
