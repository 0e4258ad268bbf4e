"""From a row for each attempt to a row for each condition."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from robust.experiments.cells import CLEAN, Cell
from robust.measures import speaker_interval

Row = dict[str, Any]
CELL = ("method", "gradient", "eot", "eps")
CONDITION = (*CELL, "steps", "purifier", "weights", "cloner", "verifier")


def cell_of(row: Row) -> Cell:
    return Cell(*(row[column] for column in CELL))


def grouped(rows: Sequence[Row], columns: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def mean(rows: Sequence[Row], column: str) -> float | None:
    values = [row[column] for row in rows if row[column] is not None]
    return fmean(values) if values else None


def with_counted(results: Sequence[Row]) -> list[Row]:
    """As in the paper, dSVA counts a clip only if its clean clone is accepted."""
    clonable = {
        r["clip"] for r in results if r["method"] == CLEAN and r["purifier"] == "none" and r["accepted"]
    }
    return [{**row, "counted": int(row["clip"] in clonable)} for row in results]


def summarise(results: Sequence[Row]) -> list[Row]:
    """`results` come from `with_counted`."""
    summary = [
        {**dict(zip(CONDITION, condition, strict=True)), **measures(rows)}
        for condition, rows in grouped(results, CONDITION).items()
    ]
    for choices in grouped(summary, CELL).values():
        worst = max((row["dsva"] for row in choices if row["dsva"] is not None), default=None)
        for row in choices:
            row["dsva_worst_purifier"] = worst
    return summary


def measures(rows: Sequence[Row]) -> Row:
    counted = [row for row in rows if row["counted"]]
    clips, counted_clips = grouped(rows, ["clip"]), grouped(counted, ["clip"]).values()
    low = high = any_draw = None
    if counted:
        low, high = speaker_interval(
            [row["accepted"] for row in counted], [row["speaker"] for row in counted]
        )
        any_draw = fmean(any(row["accepted"] for row in draws) for draws in counted_clips)
    return {
        "dsva": mean(counted, "accepted"),
        "dsva_low": low,
        "dsva_high": high,
        "dsva_any_draw": any_draw,
        "dsva_other_clips": mean(counted, "other_clips_accepted"),
        "similarity": mean(counted, "similarity"),
        **{column: mean(rows, column) for column in ("voice_match", "voice_similarity", "snr", "stoi")},
        "draws": len(rows) // len(clips),
        "clips": len(counted_clips),
        "clips_left_out": len(clips) - len(counted_clips),
        "clips_unaligned": sum(bool(draws[0]["alignment_problem"]) for draws in clips.values()),
    }
