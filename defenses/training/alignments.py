"""A training corpus's alignments, made once."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from robust.corpus import Clip
from robust.defenses.aligners.sphinx import align
from robust.defenses.phones import Phone
from robust.files import write_text
from robust.progress import progress_bar

log = logging.getLogger(__name__)


def aligned_corpus(clips: Sequence[Clip], cache: Path) -> dict[str, list[Phone]]:
    """Clips without a transcript get no phones, and train the unguided case."""
    if not cache.exists():
        found = {}
        with progress_bar("Aligning", len(clips)) as advance:
            for clip in clips:
                found[clip.name] = align(clip.audio, clip.text or "")
                if clip.text and not found[clip.name]:
                    log.warning("%s: its transcript does not fit the audio; training without phones", clip)
                advance(1)
        write_text(cache, json.dumps(found))
    stored = json.loads(cache.read_text(encoding="utf-8"))
    return {name: [Phone(*phone) for phone in phones] for name, phones in stored.items()}
