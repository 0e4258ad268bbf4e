"""Cloners that read and write audio files."""

import hashlib
import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from robust.audio import RATE, resampled, write_audio
from robust.cloners.cloner import Cloner, Content
from robust.errors import RobustVoiceError
from robust.files import sha256


def fingerprint(files: Iterable[Path]) -> str:
    """Of their contents alone, so that it is the same wherever they lie."""
    return hashlib.sha256("".join(map(sha256, files)).encode()).hexdigest()[:16]


def read_clone(path: Path, cloner: str) -> Tensor:
    """Unlike `read_audio` it lets a short or silent clip through: a failed clone is a result."""
    import soundfile

    if not path.is_file():
        raise RobustVoiceError(f"cloner {cloner}: finished without writing a clone to the file it was given")
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise RobustVoiceError(f"cloner {cloner}: its clone is not audio ({error.error_string})") from error
    clone = resampled(torch.from_numpy(samples.mean(axis=1)), rate, RATE)
    if not clone.isfinite().all():
        raise RobustVoiceError(f"cloner {cloner}: its clone has non-finite samples (NaN or infinity)")
    return clone


class FileCloner(Cloner):
    @abstractmethod
    def write_clone(self, *, reference: str, content: str, text: str, out: str, seed: int) -> None:
        """`reference`, `content` and `out` are the paths of WAV files."""

    def clone(self, references: Sequence[Tensor], content: Content, seed: int) -> list[Tensor]:
        return [self.clone_one(reference, content, seed) for reference in references]

    def clone_one(self, reference: Tensor, content: Content, seed: int) -> Tensor:
        with tempfile.TemporaryDirectory(prefix="robust-voice-") as scratch:
            voice, words, out = (Path(scratch, f"{name}.wav") for name in ("reference", "content", "out"))
            write_audio(voice, reference)
            write_audio(words, content.audio)
            self.write_clone(
                reference=str(voice), content=str(words), text=content.text, out=str(out), seed=seed
            )
            return read_clone(out, self.name)
