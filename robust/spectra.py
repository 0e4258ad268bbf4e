"""Short-time spectra in real arithmetic, which is quicker to differentiate than complex."""

from functools import cache, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.audio import RATE

MEL_WINDOW = 400
MEL_HOP = 160


def stft(audio: Tensor, window: Tensor, hop: int, pad_mode: str = "reflect") -> Tensor:
    """(batch, samples) to (batch, 2, frames, bins): real and imaginary planes."""
    spectrum = torch.stft(audio, len(window), hop, window=window, pad_mode=pad_mode, return_complex=True)
    return torch.view_as_real(spectrum).permute(0, 3, 2, 1).contiguous()


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    pieces = F.pad(frames, (0, -frames.shape[2] % hop)).split(hop, 2)
    shifted = (F.pad(piece, (0, 0, index, len(pieces) - 1 - index)) for index, piece in enumerate(pieces))
    return reduce(torch.add, shifted).flatten(1)


def istft(planes: Tensor, window: Tensor, hop: int, samples: int) -> Tensor:
    """The inverse of `stft`. torch.istft checks its window on the host, which would stall a GPU."""
    frames = torch.fft.irfft(torch.complex(*planes.unbind(1)), len(window)) * window
    envelope = overlap_add(window.square().expand(1, planes.shape[2], -1), hop)
    kept = slice(len(window) // 2, len(window) // 2 + samples)
    return overlap_add(frames, hop)[:, kept] / envelope[:, kept]


def power(planes: Tensor) -> Tensor:
    real, imaginary = planes.unbind(1)
    return torch.addcmul(real * real, imaginary, imaginary)


@cache
def mel_filters(bands: int, window: int, device: torch.device) -> Tensor:
    """Slaney's filter bank, (bins, bands)."""
    from librosa.filters import mel

    return torch.from_numpy(mel(sr=RATE, n_fft=window, n_mels=bands).T.copy()).to(device)


def mel_power(audio: Tensor, bands: int, window: int = MEL_WINDOW) -> Tensor:
    """(batch, samples) to (batch, frames, bands), 100 frames a second."""
    hann = torch.hann_window(window, dtype=audio.dtype, device=audio.device)
    filters = mel_filters(bands, window, audio.device).to(audio.dtype)
    return power(stft(audio, hann, MEL_HOP, "constant")) @ filters


def band_limited(audio: Tensor, rate: int) -> Tensor:
    """What is left of it once saved at `rate`. The filter is its own transpose."""
    if rate >= RATE:
        return audio
    return torch.fft.irfft(torch.fft.rfft(audio)[: int(0.46 * len(audio) * rate / RATE)], len(audio))
