"""An encoder of your own: robust-voice adaptive --verifier examples/own_encoder.py:Timbre

Give it as --encoder to attack it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from robust.encoders.encoder import Encoder
from robust.spectra import mel_power


class Timbre(Encoder):
    """The shape of a clip's average spectrum."""

    threshold = 0.9  # or leave it out, and use --calibrate

    def forward(self, rows: Sequence[Tensor]) -> Tensor:
        spectra = torch.stack([mel_power(row[None], 40)[0].mean(0).log() for row in rows])
        return spectra - spectra.mean(1, keepdim=True)
