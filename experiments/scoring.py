"""Scoring a protected clip: one row for each of the impostor's attempts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from robust.corpus import Clip, save_clip
from robust.experiments.content import Content
from robust.experiments.impostor import Impostor
from robust.experiments.summary import Row
from robust.measures import snr, stoi
from robust.strangers import Strangers


class Scorer:
    def __init__(self, impostor: Impostor, corpus: Strangers, contents: dict[str, Content]) -> None:
        """`contents` maps each clip's name to the words that its clones say."""
        self.impostor, self.corpus, self.contents, self.verifier = impostor, corpus, contents, corpus.verifier

    def rows(self, clean: Clip, protected: Clip, guidance: Tensor, folder: Path) -> list[Row]:
        """Score against the clean clip, and save the first draw's audio under `folder`."""
        content = self.contents[clean.name]
        owner = self.verifier.embed([clean.audio])[0]
        others = self.other_clips(clean)
        enrolment = F.normalize(self.corpus.embeddings[others].sum(0), dim=0)
        cost = {"snr": snr(clean.audio, protected.audio), "stoi": stoi(clean.audio, protected.audio)}
        attempts = list(self.impostor.attempts(protected, guidance, content))
        voices = self.verifier.embed([attempt.reference for attempt in attempts])
        clones = self.verifier.embed([attempt.clone for attempt in attempts])
        rows = []
        for attempt, voice, clone in zip(attempts, voices, clones, strict=True):
            if attempt.draw == 0:
                save_clip(
                    replace(content.clip, name=clean.name, audio=attempt.clone),
                    folder / f"clone-{attempt.purifier}",
                )
            if attempt.draw == 0 and attempt.purifier != "none":
                save_clip(protected.with_audio(attempt.reference), folder / attempt.purifier)
            similarity, voice_similarity = float(clone @ owner), float(voice @ owner)
            others_similarity = float(clone @ enrolment) if others else None
            rows.append(
                {
                    "purifier": attempt.purifier,
                    "cloner": self.impostor.cloner.name,
                    "verifier": self.verifier.name,
                    "clip": clean.name,
                    "speaker": clean.speaker,
                    "draw": attempt.draw,
                    "similarity": similarity,
                    "accepted": self.accepts(similarity),
                    "voice_similarity": voice_similarity,
                    "voice_match": self.accepts(voice_similarity),
                    "other_clips_similarity": others_similarity,
                    "other_clips_accepted": self.accepts(others_similarity),
                    **cost,
                    "content": content.clip.name,
                }
            )
        return rows

    def other_clips(self, clip: Clip) -> Sequence[int]:
        pool = self.corpus.pool
        return [
            i for i, other in enumerate(pool) if other.speaker == clip.speaker and other.name != clip.name
        ]

    def accepts(self, similarity: float | None) -> int | None:
        return None if similarity is None else int(similarity >= self.verifier.threshold)
