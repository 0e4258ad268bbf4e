"""Reading a run folder's results, one cell at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from robust.errors import InputError
from robust.experiments.cells import FINISHED
from robust.experiments.folders import read_record
from robust.experiments.run_folder import RunFolder
from robust.experiments.soundness import warnings_for
from robust.experiments.summary import Row, cell_order, is_clean, summarise, unclonable, with_counted


class Findings(NamedTuple):
    folder: Path
    summary: list[Row]
    curves: dict[str, dict[str, list[float]]]
    warnings: list[str]
    is_whole: bool


def read_findings(path: Path, each_cell: Callable[[list[Row]], None] = lambda rows: None) -> Findings:
    """A condition that lacks some of its clips is left out, with a warning."""
    read_record(path)
    folder = RunFolder(path)
    places, summary, curves, unfinished = folder.places(), [], {}, []
    left_out: set[tuple[object, ...]] | None = None
    for place in sorted(places, key=lambda place: cell_order(places[place])):
        first, (rows, curve, is_whole) = places[place], folder.read(place)
        if is_clean(first) and rows:
            left_out = unclonable(rows)
        if not is_whole:
            unfinished.append(
                f"{first['cell']}: unfinished conditions are left out. The same command resumes them."
            )
        if rows and (left_out is not None or first["cloner"] == FINISHED):
            results = with_counted(sorted(rows, key=lambda row: row["clip"]), left_out or set())
            each_cell(results)
            summary += summarise(results)
            curves[first["cell"]] = curve
    if not summary:
        raise InputError(f"{path}: has no finished results; the command that made it resumes it")
    return Findings(path, summary, curves, unfinished + warnings_for(summary, curves), not unfinished)
