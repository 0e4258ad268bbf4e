"""Measuring a protected recording as an impostor would use it: a few seconds at a time."""

from collections.abc import Iterator, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from robust.audio import RATE, SILENT_LEVEL
from robust.cloners.converter import Converter
from robust.corpus import Clip, demo_clips
from robust.defenses.aligners.sphinx import with_words
from robust.defenses.catalog import Purifiers
from robust.experiments.cells import choices_around
from robust.experiments.content import content_of
from robust.experiments.impostor import Impostor
from robust.experiments.scoring import Enrolment, score
from robust.experiments.summary import Row, grouped
from robust.strangers import Strangers
from robust.verifier import Verifier

EXCERPT, MAX_EXCERPTS, DRAWS = 5 * RATE, 12, 2
SPEECH_SHARE = 0.2  # of the recording's level; a quieter excerpt is a pause


class Audit(NamedTuple):
    """Under the impostor's best choice of purifier."""

    accepted: int
    clones: int
    similarity: float
    purifier: str


def excerpts(clean: Clip) -> list[slice]:
    """Spread evenly, so they fall across the seams of a protection's segments."""
    starts = torch.linspace(
        0, max(0, clean.samples - EXCERPT), min(MAX_EXCERPTS, -(-clean.samples // EXCERPT))
    )
    places = [slice(start, start + EXCERPT) for start in starts.long().tolist()]
    least = max(SILENT_LEVEL, SPEECH_SHARE * float(clean.audio.std()))
    if spoken := [place for place in places if clean.audio[place].std() >= least]:
        return spoken
    loudest = max(
        range(0, max(1, clean.samples - EXCERPT), RATE),
        key=lambda at: float(clean.audio[at : at + EXCERPT].std()),
    )
    return [slice(loudest, loudest + EXCERPT)]


class Auditor:
    def __init__(self, purifiers: Purifiers, purifier: str, verifier: Verifier, seed: int) -> None:
        self.impostor = Impostor(purifiers, [Converter(verifier.device)], DRAWS, seed, verifier.device)
        self.choices, self.verifier, self.seed = list(dict.fromkeys(choices_around(purifier))), verifier, seed
        self.strangers, self.content = Strangers(demo_clips(), verifier), cache(content_of)

    def audit(self, tracks: Sequence[tuple[Clip, Tensor]]) -> Audit:
        """Each track is the clean clip and its protected audio."""
        rows = [row for clean, protected in tracks for row in self.rows(clean, protected)]
        found = [
            Audit(sum(r["accepted"] for r in own), len(own), fmean(r["similarity"] for r in own), purifier)
            for (purifier,), own in grouped(rows, ["purifier"]).items()
        ]
        return max(found, key=lambda audit: (audit.accepted / audit.clones, audit.similarity))

    def rows(self, clean: Clip, protected: Tensor) -> Iterator[Row]:
        for place in excerpts(clean):
            text = clean.text if clean.samples <= EXCERPT else None
            part = with_words(
                Clip(f"{clean.name} at {place.start}", clean.audio[place], text=text, path=clean.path)
            )
            (voice,) = self.verifier.embed([part.audio])
            content = self.content(self.strangers.content(part, voice, self.seed))
            (attempts,) = self.impostor.attempts([part.with_audio(protected[place])], [content], self.choices)
            yield from score(attempts, self.verifier, Enrolment(self.verifier.threshold, voice, None))
