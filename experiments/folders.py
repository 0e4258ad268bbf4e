"""Folders of resumable work, which hold one set of settings and one process at a time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from robust.corpus import Clip, content_hash
from robust.errors import InputError
from robust.files import write_text

FORMAT = 1
PACKAGES = ("robust-voice", "torch", "numpy", "pocketsphinx", "resemblyzer", "soundfile", "soxr", "pystoi")


def clip_hashes(clips: Sequence[Clip]) -> dict[str, str]:
    return {clip.name: content_hash(clip) for clip in clips}


def check_outside(out: Path, sources: Iterable[Path | None]) -> None:
    """Outputs inside an input folder would be read as inputs the next time."""
    for source in sources:
        if source and source.is_dir() and out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--out {out}: lies inside the input folder {source}; choose another place")
    for place in (out, *out.parents):
        if place.is_file():
            raise InputError(f"--out {out}: {place} is a file, not a folder")


@contextmanager
def claimed(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Lock a folder that is new or was made with these very settings."""
    record = folder / "settings.json"
    folder.mkdir(parents=True, exist_ok=True)
    if not record.exists() and any(folder.glob("[!.]*")):
        raise InputError(f"--out {folder}: already holds other files; choose a new folder")
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"--out {folder}: another process is working in this folder") from error
    with lock:
        if record.exists():
            check_same(record, settings)
        else:
            packages = {name: version(name) for name in PACKAGES}
            write_text(
                record, json.dumps({"format": FORMAT, "settings": settings, "packages": packages}, indent=1)
            )
        yield


def check_same(record: Path, settings: dict[str, Any]) -> None:
    try:
        stored = json.loads(record.read_text(encoding="utf-8"))
        newer, before = stored["format"] > FORMAT, dict(stored["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{record}: not a robust-voice settings file; choose a new --out") from error
    if newer:
        raise InputError(f"{record}: has format {stored['format']}; upgrade robust-voice to open it")
    if changed := [key for key, value in settings.items() if before.get(key) != value]:
        raise InputError(
            f"--out {record.parent}: was made with other {', '.join(changed)}; choose a new folder"
        )
