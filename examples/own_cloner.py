"""A cloner of your own: robust-voice adaptive --cloner examples/own_cloner.py:Equaliser"""

from collections.abc import Sequence

import torch
from torch import Tensor

from robust.cloners.cloner import Cloner, Content


def spectrum(audio: Tensor) -> Tensor:
    return torch.stft(audio, 512, window=torch.hann_window(512), return_complex=True)


class Equaliser(Cloner):
    """Gives the content each reference's average spectrum. A real cloner loads its model in __init__."""

    def clone(self, references: Sequence[Tensor], content: Content, seed: int) -> list[Tensor]:
        words = spectrum(content.audio)
        gains = [spectrum(voice).abs().mean(1) / (words.abs().mean(1) + 1e-6) for voice in references]
        return [torch.istft(words * gain[:, None], 512, window=torch.hann_window(512)) for gain in gains]
