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


def trim_silences(audio: Tensor) -> Tensor:
    """Audio in which the detector hears nothing stays whole: fooling it must not pass for protection."""
    kept = torch.from_numpy(np.flatnonzero(speech_windows(audio))).to(audio.device)
    if not len(kept):
        return audio
    return audio[: len(audio) // WINDOW * WINDOW].view(-1, WINDOW).index_select(0, kept).flatten()
