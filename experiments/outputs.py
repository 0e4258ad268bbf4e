"""The output folder of `protect`, `purify` or `clone`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robust.audio import RATE
from robust.corpus import Clip, output_paths, save_clip
from robust.errors import InputError
from robust.experiments.folders import check_outside
from robust.files import write_text


class Outputs:
    """Each output is a .wav, a .txt of its words and a .json of how it was made."""

    def __init__(
        self, command: str, folder: Path, inputs: Mapping[str, Path], sources: Sequence[Path | None]
    ) -> None:
        """Refuses at once to replace anything but this command's own earlier outputs."""
        self.command, self.folder = command, folder
        check_outside(folder, sources)
        taken = {
            path.resolve().with_suffix("") for path in (*sources, *inputs.values()) if path and path.is_file()
        }
        for name in inputs:
            audio, text = output_paths(name, folder)
            if audio.resolve().with_suffix("") in taken:
                raise InputError(f"{audio}: would take an input's place; choose another --out")
            existing = [path for path in (audio, text, self.record(name)) if path.exists()]
            if existing and not self.made_before(name):
                raise InputError(
                    f"{existing[0]}: exists, and `{command}` did not make it; choose another --out"
                )

    def record(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def made_before(self, name: str) -> bool:
        try:
            return bool(json.loads(self.record(name).read_bytes())["command"] == self.command)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def save(self, clip: Clip, rate: int = RATE, **facts: Any) -> None:
        write_text(
            self.record(clip.name),
            json.dumps({"command": self.command, **facts}, indent=1, ensure_ascii=False),
        )
        save_clip(clip, self.folder, rate)
