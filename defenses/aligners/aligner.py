"""What every aligner offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from robust.corpus import Clip, content_hash
from robust.defenses.phones import Alignment


class Aligner(ABC):
    last: tuple[list[str], list[Alignment]] = ([], [])

    def remembered(self, clips: Sequence[Clip]) -> list[Alignment]:
        """PhonePuRe's variants ask about the same clips in turn."""
        if (keys := [clip.name + content_hash(clip) for clip in clips]) != self.last[0]:
            self.last = keys, self.align(clips)
        return self.last[1]

    @abstractmethod
    def align(self, clips: Sequence[Clip]) -> list[Alignment]:
        """One for each clip. A clip that fails has no phones, and says why."""

    @abstractmethod
    def identity(self) -> str:
        """Differs whenever the alignments might."""
