"""Resemblyzer's trimming of long silences."""

import numpy as np
import torch
from torch import Tensor

from robust.audio import RATE, to_pcm16

WINDOW = 480
STRICTEST_MODE = 3


def speech_windows(audio: Tensor) -> np.ndarray:
    """For each whole 30 ms window, whether it is speech or within 90 ms of it."""
    # The extension itself: its Python wrapper needs pkg_resources, which setuptools has dropped.
    import _webrtcvad

    detector = _webrtcvad.create()
    _webrtcvad.init(detector)
    _webrtcvad.set_mode(detector, STRICTEST_MODE)
    pcm, size = to_pcm16(audio), 2 * WINDOW
    starts = range(0, len(pcm) - size + 1, size)
    flags = [_webrtcvad.process(detector, RATE, pcm[start : start + size], WINDOW) for start in starts]
    majority = np.convolve(flags, np.ones(8))[4:-3] > 4
    return np.convolve(majority, np.ones(7))[3:-3] > 0


def speech_indices(audio: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(speech_windows(audio))).to(audio.device)


def keep_windows(audio: Tensor, indices: Tensor) -> Tensor:
    """Audio in which the detector hears nothing stays whole: fooling it must not pass for protection."""
    if not len(indices):
        return audio
    return audio[: len(audio) // WINDOW * WINDOW].view(-1, WINDOW).index_select(0, indices).flatten()


def trim_silences(audio: Tensor) -> Tensor:
    return keep_windows(audio, speech_indices(audio))


class EarlierSilences:
    """Trims each row where the same row of the previous step had silence, and the first step not at all.

    The detector runs on the host. This way a GPU waits for it between steps and never inside one.
    """

    def __init__(self) -> None:
        self.rows: list[Tensor] = []
        self.indices: list[Tensor] = []

    def begin_step(self) -> None:
        self.rows, self.indices = [], [speech_indices(row) for row in self.rows]

    def rewind(self) -> None:
        """Start the step's rows again."""
        self.rows = []

    def __call__(self, audio: Tensor) -> Tensor:
        self.rows.append(audio.detach())
        return keep_windows(audio, self.indices[len(self.rows) - 1]) if self.indices else audio
