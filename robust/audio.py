"""Reading, checking and saving audio. Inside the package it is 16 kHz mono float32."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robust.errors import InputError
from robust.files import replacing

RATE = 16000
MIN_SECONDS = 1.0
MAX_SECONDS = 60.0
SILENT_LEVEL = 1e-4  # -80 dBFS: dither, at most


def check_duration(seconds: float, name: object, limit: float = MAX_SECONDS) -> None:
    if seconds == 0:
        raise InputError(f"{name}: holds no audio")
    if not seconds >= MIN_SECONDS:
        raise InputError(f"{name}: too short ({seconds:.3f} s; a clip needs {MIN_SECONDS:g} s)")
    if seconds > limit:
        raise InputError(f"{name}: too long ({seconds:.1f} s; cut it into clips of {limit:g} s or less)")


def check_audio(audio: Tensor, name: object, limit: float = MAX_SECONDS) -> None:
    """Refuse audio that an encoder would give a confident but meaningless embedding."""
    if audio.ndim != 1:
        raise InputError(f"{name}: expected one channel of samples, not shape {tuple(audio.shape)}")
    check_duration(len(audio) / RATE, name, limit)
    if not audio.isfinite().all():
        raise InputError(f"{name}: has non-finite samples (NaN or infinity)")
    if audio.std() < SILENT_LEVEL:
        raise InputError(f"{name}: is silent")


def read_audio(path: Path, limit: float = MAX_SECONDS) -> Tensor:
    """Decode, mix down and resample a clip of at most `limit` seconds."""
    # Imported here so that the numerical core needs torch alone.
    import soundfile
    import soxr

    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            rate = file.samplerate
            check_duration(file.frames / rate, path, limit)
            samples = file.read(dtype="float32", always_2d=True).mean(axis=1)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: not readable as audio ({error.error_string})") from error
    except OSError as error:
        raise InputError(f"{path}: not readable ({error.strerror})") from error
    audio = torch.from_numpy(samples if rate == RATE else soxr.resample(samples, rate, RATE))
    check_audio(audio, path, limit)
    # Lossy decoders and resampling overshoot a little; much more means integers stored as floats.
    if (peak := float(audio.abs().max())) > 2:
        raise InputError(f"{path}: samples reach {peak:g}, far outside [-1, 1]; normalise it first")
    return audio.clamp(-1, 1)


def write_audio(path: Path, audio: Tensor) -> None:
    """Save as float WAV: rounding to integers could push a protection past its budget."""
    import soundfile

    with replacing(path) as scratch, scratch.open("wb") as stream:
        soundfile.write(stream, audio.detach().cpu().numpy(), RATE, format="WAV", subtype="FLOAT")


def to_pcm16(audio: Tensor) -> bytes:
    return (audio.detach().clamp(-1, 1) * 32767).round().cpu().numpy().astype(np.int16).tobytes()
