"""What a run stores: the audio, and a file of rows for each finished task."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from robust.corpus import save_clip
from robust.errors import InputError
from robust.experiments.scoring import Row
from robust.experiments.tasks import Result
from robust.files import write_text
from robust.noise import seed_for


class StoredCell(NamedTuple):
    """The rows of the conditions that have all their clips, and the optimiser's mean curves."""

    rows: list[Row]
    curves: dict[str, list[float]]
    is_whole: bool


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def audio(self, cell: str) -> Path:
        return self.path / "audio" / cell

    def save(self, result: Result, clips_in_cell: int) -> None:
        """The rows go last, so a task that has them has its audio too."""
        cell, keys = result.rows[0]["cell"], sorted({(row["clip"], row["purifier"]) for row in result.rows})
        for folder, clip in result.audio:
            save_clip(clip, self.audio(cell) / folder)
        part = {"clips_in_cell": clips_in_cell, "curves": result.curves, "rows": result.rows}
        write_text(self.path / "cells" / cell / f"{seed_for(keys):014x}.json", json.dumps(part))

    def parts(self, place: Path) -> Iterator[dict[str, Any]]:
        for file in [place] if place.is_file() else sorted(place.glob("[!.]*.json")):
            try:
                stored = json.loads(file.read_text(encoding="utf-8"))
            except ValueError as error:
                raise InputError(
                    f"{file}: damaged; delete it, and the same command computes it again"
                ) from error
            yield from_format_1(stored, file.stem) if isinstance(stored, list) else stored

    def finished(self, cell: str) -> dict[str, set[str]]:
        """The purifiers that each clip has been scored under."""
        done = defaultdict(set)
        for part in self.parts(self.path / "cells" / cell):
            for row in part["rows"]:
                done[row["clip"]].add(row["purifier"])
        return done

    def places(self) -> dict[Path, Row]:
        """Where each cell is stored, and one of its rows."""
        root = self.path / "cells"
        found = {file if file.parent == root else file.parent for file in root.rglob("[!.]*.json")}
        return {place: next(self.parts(place))["rows"][0] for place in sorted(found)}

    def read(self, place: Path) -> StoredCell:
        parts = list(self.parts(place))
        rows, clips = [row for part in parts for row in part["rows"]], defaultdict(set)
        for row in rows:
            clips[row["purifier"]].add(row["clip"])
        whole = [row for row in rows if len(clips[row["purifier"]]) == parts[0]["clips_in_cell"]]
        return StoredCell(whole, mean_curves(parts), len(whole) == len(rows))


def mean_curves(parts: Sequence[dict[str, Any]]) -> dict[str, list[float]]:
    optimised = [part for part in parts if part["curves"]]
    clips = sum(len({row["clip"] for row in part["rows"]}) for part in optimised)
    return {
        name: [
            sum(values) / clips for values in zip(*(part["curves"][name] for part in optimised), strict=True)
        ]
        for name in (optimised[0]["curves"] if optimised else ())
    }


def from_format_1(rows: list[Row], cell: str) -> dict[str, Any]:
    """It had one file for each cell, PhonePuRe alone, and GE2E as both target and verifier."""
    unknown = dict.fromkeys(["snr_budget", "masking_budget", "stage1_steps", "stage2_steps", "mos", "voice"])
    against, encoders = "phonepure" if rows[0]["eot"] else "none", "ge2e" if rows[0]["steps"] else None
    added = {**unknown, "cell": cell, "against": against, "encoders": encoders, "threshold": 0.697}
    return {
        "clips_in_cell": len({row["clip"] for row in rows}),
        "curves": {},
        "rows": [added | row for row in rows],
    }
