"""A training corpus's alignments, made once."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from robust.corpus import Clip
from robust.defenses.aligners.aligner import Aligner
from robust.defenses.phones import Phone
from robust.errors import InputError
from robust.files import write_text

log = logging.getLogger(__name__)


def aligned_corpus(clips: Sequence[Clip], aligner: Aligner, cache: Path) -> dict[str, list[Phone]]:
    """Clips without a transcript get no phones, and train the unguided case."""
    if not cache.exists():
        transcribed = [clip for clip in clips if clip.text]
        log.info("Aligning the %d of %d clips that have transcripts", len(transcribed), len(clips))
        found: dict[str, Sequence[Phone]] = {clip.name: [] for clip in clips}
        for clip, (phones, problem) in zip(transcribed, aligner.align(transcribed), strict=True):
            found[clip.name] = phones
            if problem:
                log.warning("%s: trains without phones: %s", clip, problem)
        if not any(found.values()):
            raise InputError("no clip could be aligned, so there are no phones to learn from")
        write_text(cache, json.dumps(found))
    stored = json.loads(cache.read_text(encoding="utf-8"))
    return {name: [Phone(*phone) for phone in phones] for name, phones in stored.items()}
