"""Finding clips, their speakers and their transcripts."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from torch import Tensor

from robust.audio import read_audio, write_audio
from robust.errors import InputError
from robust.files import write_text

DEMO = Path(__file__).parent / "demo"
# The last three cannot be decoded. They are listed so that they are refused by name, not passed over.
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aif", ".aiff", ".m4a", ".aac", ".wma")


@dataclass(frozen=True, eq=False)
class Clip:
    """A recording. `name` is its path in its corpus without the suffix, and it keys its noise."""

    name: str
    audio: Tensor
    speaker: str = ""
    text: str | None = None
    path: Path | None = None

    def with_audio(self, audio: Tensor) -> "Clip":
        return replace(self, audio=audio)

    def __str__(self) -> str:
        return str(self.path or self.name)


def content_hash(clip: Clip) -> str:
    """Of the samples and words, so that a corpus may move."""
    return hashlib.sha256(clip.audio.numpy().tobytes() + (clip.text or "").encode()).hexdigest()


def load_clips(source: Path | str) -> list[Clip]:
    """Read and check a file, or every audio file under a folder."""
    source = Path(source)
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    root = source if source.is_dir() else source.parent
    clips: dict[str, Clip] = {}
    for path in audio_files(source) if source.is_dir() else [source]:
        name = path.relative_to(root).with_suffix("").as_posix()
        # Case is folded because some file systems fold it.
        if twin := clips.get(name.casefold()):
            raise InputError(f"{path}: would share its outputs with {twin}; rename one of them")
        clips[name.casefold()] = Clip(name, read_audio(path), speaker_of(name), read_transcript(path), path)
    if not clips:
        raise InputError(f"{source}: no audio files (WAV, FLAC, OGG or MP3) in this folder")
    return list(clips.values())


def demo_clips() -> list[Clip]:
    """The speech that comes with the package, named apart from any corpus of the user's."""
    return [replace(clip, name=f"demo/{clip.name}") for clip in load_clips(DEMO)]


def audio_files(folder: Path) -> list[Path]:
    """Visible audio files in a fixed order, through linked folders too."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            found += audio_files(path)
        elif path.suffix.lower() in AUDIO_SUFFIXES:
            found.append(path)
    return found


def speaker_of(name: str) -> str:
    """The speaker in a LibriSpeech name (SPEAKER-CHAPTER-N), else the top folder, else the file."""
    path = PurePosixPath(name)
    fields = path.name.split("-")
    if len(fields) == 3 and all(map(str.isdigit, fields)) and path.parent.name in ("", *fields[:2]):
        return fields[0]
    return path.parts[0]


def read_transcript(path: Path) -> str | None:
    for beside in (path.with_suffix(".txt"), path.with_suffix(".lab")):
        if beside.is_file():
            return " ".join(read_text(beside).split()) or None
    for listing in sorted(path.parent.glob("[!.]*.trans.txt")):
        for line in read_text(listing).splitlines():
            if (fields := line.split()) and fields[0] == path.stem:
                return " ".join(fields[1:]) or None
    return None


def read_text(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8")
    return text


def output_paths(clip: Clip, folder: Path) -> tuple[Path, Path]:
    return folder / f"{clip.name}.wav", folder / f"{clip.name}.txt"


def save_clip(clip: Clip, folder: Path) -> None:
    """Write the audio with its words beside it, since recognition is poor on perturbed audio."""
    audio_path, text_path = output_paths(clip, folder)
    write_text(text_path, f"{clip.text or ''}\n")
    write_audio(audio_path, clip.audio)
