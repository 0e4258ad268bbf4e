"""Phone labels, and laying an alignment out over time."""

from typing import NamedTuple

import torch
from torch import Tensor

ARPABET = (
    "AA AE AH AO AW AY B CH D DH EH ER EY F G HH IH IY JH K L M N NG OW OY P R S SH T TH UH UW V W Y Z ZH"
)
LABELS = ("unknown", "SIL", *ARPABET.split())
UNKNOWN = 0


class Phone(NamedTuple):
    label: str
    start: float
    end: float


def phones_at(alignment: list[Phone], seconds: Tensor) -> Tensor:
    """The index in LABELS of the phone spoken at each time. No alignment gives UNKNOWN throughout."""
    if not alignment:
        return torch.full(seconds.shape, UNKNOWN)
    indices = torch.tensor([LABELS.index(phone.label) for phone in alignment])
    return indices[
        torch.bucketize(seconds, torch.tensor([phone.start for phone in alignment[1:]]), right=True)
    ]
