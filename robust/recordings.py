"""A real recording at its own rate and channels, and the 16 kHz tracks that are heard in it."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.audio import RATE, check_audio, live_channels, opened, read_channels, resampled
from robust.errors import InputError

MAX_SECONDS = 1800
MAX_SAMPLES = 180_000_000  # over all channels: half an hour of 48 kHz stereo
ALIKE = 0.85  # a channel's correlation with the mix


class Track(NamedTuple):
    """A voice that an impostor could take, and how strongly each channel carries it."""

    audio: Tensor
    gains: Tensor


def check_size(path: Path) -> None:
    with opened(path, MAX_SECONDS) as file:
        if file.frames * file.channels > MAX_SAMPLES:
            raise InputError(
                f"{path}: too large (over {MAX_SAMPLES:,} samples in all channels); cut it in parts"
            )


class Recording:
    def __init__(self, path: Path) -> None:
        check_size(path)
        self.path, (self.channels, self.rate) = path, read_channels(path, MAX_SECONDS)

    def tracks(self) -> list[Track]:
        """The mix, if the channels hold the same voice. Otherwise each channel alone."""
        live = live_channels(self.channels)
        mix = self.channels @ (live / live.sum())
        overlap = torch.stack([torch.dot(channel, mix) for channel in self.channels.T])
        likeness = torch.stack([F.cosine_similarity(channel, mix, 0) for channel in self.channels.T])
        if likeness[live].min() > ALIKE:
            found = [Track(resampled(mix, self.rate, RATE), overlap / torch.dot(mix, mix) * live)]
        else:
            found = [
                Track(resampled(self.channels[:, index].contiguous(), self.rate, RATE), gains)
                for index, gains in enumerate(torch.eye(len(live)))
                if live[index]
            ]
        for track in found:
            check_audio(track.audio, self.path, MAX_SECONDS)
            track.audio.clamp_(-1, 1)
        return found

    def heard(self, track: Track) -> Tensor:
        """A track as the channels hold it now."""
        live = (track.gains != 0).float()
        return resampled(self.channels @ (live / live.sum()), self.rate, RATE).clamp(-1, 1)
