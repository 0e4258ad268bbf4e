"""Folders of resumable work, which hold one set of settings and one process at a time."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from robust.errors import InputError
from robust.files import remove_scratch, write_text

FORMAT = 2
PACKAGES = ("robust-voice", "torch", "numpy", "pocketsphinx", "resemblyzer", "soundfile", "soxr", "pystoi")


def check_outside(out: Path, sources: Iterable[Path | None]) -> None:
    """Outputs inside an input folder would be read as inputs the next time."""
    for source in sources:
        if source and source.is_dir() and out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--out {out}: lies inside the input folder {source}; choose another place")
    for place in (out, *out.parents):
        if place.is_file():
            raise InputError(f"--out {out}: {place} is a file, not a folder")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"{folder}: another process is working in this folder") from error
    with lock:
        yield


@contextmanager
def claimed(folder: Path, settings: dict[str, Any], models: dict[str, str]) -> Iterator[None]:
    """Lock a folder that is new or was made with these very settings. It may gain models, not change them."""
    path = folder / "settings.json"
    folder.mkdir(parents=True, exist_ok=True)
    if not path.exists() and any(folder.glob("[!.]*")):
        raise InputError(f"--out {folder}: already holds other files; choose a new folder")
    with locked(folder):
        packages = {name: version(name) for name in PACKAGES}
        record: dict[str, Any] = {"format": FORMAT, "settings": settings, "models": {}, "packages": packages}
        if path.exists():
            record = read_record(folder)
            check_same(folder, record, json.loads(json.dumps(settings)), models)
        remove_scratch(folder)
        write_text(path, json.dumps({**record, "models": record["models"] | models}, indent=1))
        yield


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / "settings.json"
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        newer, _ = record["format"] > FORMAT, dict(record["settings"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: missing, or not a robust-voice settings file") from error
    if newer:
        raise InputError(f"{path}: has format {record['format']}; upgrade robust-voice to open it")
    return dict(record)


def check_same(
    folder: Path, record: dict[str, Any], settings: dict[str, Any], models: dict[str, str]
) -> None:
    if record["format"] < FORMAT:
        raise InputError(
            f"--out {folder}: was made by release 0.1's recipes, which new results must not join; "
            "choose a new folder (`report` still opens this one, and its weights still load)"
        )
    changed = [key for key, value in settings.items() if record["settings"].get(key) != value]
    changed += [key for key, value in models.items() if record["models"].get(key, value) != value]
    if changed:
        raise InputError(f"--out {folder}: was made with other {', '.join(changed)}; choose a new folder")
