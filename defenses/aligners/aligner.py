"""What every aligner offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from robust.corpus import Clip
from robust.defenses.phones import Alignment


class Aligner(ABC):
    @abstractmethod
    def align(self, clips: Sequence[Clip]) -> list[Alignment]:
        """One for each clip. A clip that fails has no phones, and says why."""

    @abstractmethod
    def identity(self) -> str:
        """Differs whenever the alignments might."""
