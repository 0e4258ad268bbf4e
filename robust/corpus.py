"""Clips: in memory, or checked and left on disk until they are needed."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from robust.audio import RATE, check_header, read_audio, write_audio
from robust.errors import InputError
from robust.files import write_text
from robust.layouts import Transcripts, named_files, speaker_of

DEMO = Path(__file__).parent / "demo"


@dataclass(frozen=True, eq=False)
class Clip:
    """A recording. `name` is its path in its corpus without the suffix, and it keys its noise."""

    name: str
    audio: Tensor
    speaker: str = ""
    text: str | None = None
    path: Path | None = None

    @property
    def samples(self) -> int:
        return len(self.audio)

    def load(self) -> "Clip":
        return self

    def with_audio(self, audio: Tensor) -> "Clip":
        return replace(self, audio=audio)

    def __str__(self) -> str:
        return str(self.path or self.name)


def content_hash(clip: Clip) -> str:
    """Of the samples and words, so that a corpus may move."""
    return hashlib.sha256(clip.audio.numpy(force=True).tobytes() + (clip.text or "").encode()).hexdigest()


@dataclass(frozen=True)
class Entry:
    """A clip without its samples."""

    name: str
    speaker: str
    text: str | None
    path: Path
    samples: int
    content_hash: str

    def load(self) -> Clip:
        clip = Clip(self.name, read_audio(self.path), self.speaker, self.text, self.path)
        if content_hash(clip) != self.content_hash:
            raise InputError(f"{self.path}: changed while the command ran")
        return clip

    def __str__(self) -> str:
        return str(self.path)


def each_clip(source: Path) -> Iterator[Clip]:
    files, transcripts = named_files(source), Transcripts()
    for path in files.values():
        check_header(path)  # so that a bad file is named before any is decoded
    for name, path in files.items():
        yield Clip(name, read_audio(path), speaker_of(name), transcripts.of(path), path)


def load_clips(source: Path | str) -> list[Clip]:
    """Read and check a file, or every audio file under a folder."""
    return list(each_clip(Path(source)))


def scan(source: Path) -> list[Entry]:
    """As `load_clips`, in memory that does not grow with the audio."""
    return [
        Entry(clip.name, clip.speaker, clip.text, clip.path or source, clip.samples, content_hash(clip))
        for clip in each_clip(source)
    ]


def demo_entries() -> list[Entry]:
    """The speech that comes with the package, named apart from any corpus of the user's."""
    return [replace(entry, name=f"demo/{entry.name}") for entry in scan(DEMO)]


def demo_clips() -> list[Clip]:
    return [entry.load() for entry in demo_entries()]


def output_paths(name: str, folder: Path) -> tuple[Path, Path]:
    return folder / f"{name}.wav", folder / f"{name}.txt"


def save_clip(clip: Clip, folder: Path, rate: int = RATE) -> None:
    """Write the audio with its words beside it, since recognition is poor on perturbed audio."""
    audio_path, text_path = output_paths(clip.name, folder)
    write_text(text_path, f"{clip.text or ''}\n")
    write_audio(audio_path, clip.audio, rate)
