"""What a clone is to say."""

from typing import NamedTuple

import torch
from torch import Tensor

from robust.audio import RATE
from robust.corpus import Clip
from robust.defenses.aligners.sphinx import align, with_words
from robust.defenses.phones import phones_at
from robust.spectra import MEL_HOP


class Content(NamedTuple):
    """A clip with its words, and the phone at each of the cloner's frames."""

    clip: Clip
    phones: Tensor

    @classmethod
    def of(cls, clip: Clip) -> "Content":
        clip = with_words(clip)
        seconds = torch.arange(len(clip.audio) // MEL_HOP + 1) * MEL_HOP / RATE
        return cls(clip, phones_at(align(clip.audio, clip.text or "").phones, seconds))
