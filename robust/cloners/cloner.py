"""What every cloner offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from robust.encoders.encoder import Encoder
from robust.errors import InputError


class Content(NamedTuple):
    """What a clone is to say: a stranger's clip for converters, and its words for text-to-speech."""

    name: str
    audio: Tensor
    text: str
    phones: Tensor
    """At each 10 ms frame, an index into `robust.defenses.phones.LABELS`."""


class Cloner(ABC):
    """Loads its model once. All audio is 16 kHz mono float32, on the CPU."""

    name: str

    @abstractmethod
    def clone(self, references: Sequence[Tensor], content: Content, seed: int) -> list[Tensor]:
        """The content in each reference's voice."""

    def encoder(self) -> Encoder:
        """The speaker encoder that it listens to a reference with."""
        raise InputError(f"cloner {self.name}: offers no speaker encoder to attack")

    def identity(self) -> str:
        """Differs whenever the clones might."""
        return self.name
