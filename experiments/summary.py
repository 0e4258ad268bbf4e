"""From a row for each attempt to a row for each condition."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from robust.attacks.budget import Budget
from robust.experiments.cells import BUDGET_COLUMNS, CLEAN, NOISE
from robust.experiments.scoring import Row
from robust.measures import speaker_interval

JUDGES = ("cloner", "verifier")
PROTECTION = ("cell", "method", "gradient", "eot", *BUDGET_COLUMNS.values(), "against", "steps", "encoders")
CONDITION = (*PROTECTION, "purifier", "stage1_steps", "stage2_steps", "weights", *JUDGES, "threshold")
MEASURES = {"ge2e": "dSVA", "ecapa": "xSVA"}


def measure_name(verifier: str) -> str:
    return MEASURES.get(verifier, "SVA")


def budget_of(row: Row) -> Budget | None:
    given = (Budget(kind, row[column]) for kind, column in BUDGET_COLUMNS.items() if row[column] is not None)
    return next(given, None)


def is_control(row: Row) -> bool:
    return row["method"] in (CLEAN, NOISE) and budget_of(row) is not None


def is_clean(row: Row) -> bool:
    return is_control(row) and row["method"] == CLEAN


def protection_label(row: Row) -> str:
    against = "" if row["against"] in ("none", "phonepure") else f" against {row['against']}"
    return f"{row['method']}, {row['gradient']}{against}" if row["steps"] else row["method"]


def full_label(row: Row) -> str:
    budget, eot = budget_of(row) if not is_clean(row) else None, row["eot"] and f"EOT {row['eot']}"
    return ", ".join(str(part) for part in (protection_label(row), eot, budget) if part)


def cell_order(row: Row) -> tuple[Any, ...]:
    """Clean first, then by budget, with each budget's controls before its grid."""
    budget = budget_of(row) or ("~", 0)
    return (
        *budget,
        not is_control(row),
        row["eot"] > 0,
        row["method"],
        row["gradient"],
        row["eot"],
        row["cell"],
    )


def grouped(rows: Iterable[Row], columns: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def mean(rows: Sequence[Row], column: str) -> float | None:
    values = [row[column] for row in rows if row.get(column) is not None]
    return fmean(values) if values else None


def unclonable(clean_rows: Sequence[Row]) -> set[tuple[Any, ...]]:
    """As in the paper, a clip counts for a cloner and verifier only if its clean clone is accepted."""
    failed = (row for row in clean_rows if row["purifier"] == "none" and not row["accepted"])
    return set(grouped(failed, ("clip", *JUDGES)))


def with_counted(rows: Sequence[Row], left_out: set[tuple[Any, ...]]) -> list[Row]:
    return [
        {**row, "counted": int((row["clip"], row["cloner"], row["verifier"]) not in left_out)} for row in rows
    ]


def summarise(results: Sequence[Row]) -> list[Row]:
    """`results` are one cell's, from `with_counted`."""
    summary = [
        {
            **dict(zip(CONDITION, condition, strict=True)),
            "measure": measure_name(rows[0]["verifier"]),
            **measures(rows),
        }
        for condition, rows in grouped(results, CONDITION).items()
    ]
    for choices in grouped(summary, JUDGES).values():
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
        **{
            column: mean(rows, column) for column in ("voice_match", "voice_similarity", "snr", "stoi", "mos")
        },
        "separation": separation([row for row in rows if row["voice"]]),
        "draws": len(rows) // len(clips),
        "clips": len(counted_clips),
        "clips_left_out": len(clips) - len(counted_clips),
        "clips_unaligned": sum(bool(draws[0]["alignment_problem"]) for draws in clips.values()),
    }


def separation(rows: Sequence[Row]) -> float | None:
    """The mean cosine distance between the cloner's inputs from different speakers."""
    speakers = grouped(rows, ["speaker"]).values()
    if len(speakers) < 2:
        return None
    sums = np.array([np.sum([row["voice"] for row in own], 0) for own in speakers])
    pairs = len(rows) ** 2 - sum(len(own) ** 2 for own in speakers)
    return float(1 - (np.square(sums.sum(0)).sum() - np.square(sums).sum()) / pairs)
