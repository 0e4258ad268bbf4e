"""From a run's stored rows, one for each attempt, to a row for each condition.

Attempts are added into sums for each speaker a batch at a time, so memory does not grow with the clips.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas import DataFrame, Series

from robust.defenses.catalog import NONE
from robust.errors import InputError
from robust.experiments.folders import read_record
from robust.experiments.report.statistics import UNKNOWN, interval_over
from robust.experiments.sweep.plan import BUDGET_COLUMNS, CLEAN, FINISHED
from robust.experiments.sweep.scoring import Row
from robust.experiments.sweep.store import RunFolder, StoredCell

Curves = dict[str, dict[str, list[float]]]
"""For each cell, the optimiser's loss, similarity and gradient norm at each step."""

BATCH_ROWS = 2000
ANY_MOVE = "*"  # in the purifier's place, for the impostor who tries every move
MEASURE_NAMES = {"ge2e": "dSVA", "ecapa": "xSVA"}

JUDGES, VERDICT_JUDGES = ["cloner", "verifier"], ["base_cloner", "verifier"]
CONDITION, VERDICT = ["cell", "purifier", *JUDGES], ["cell", *VERDICT_JUDGES]
PROTECTION = ["method", "gradient", "eot", *BUDGET_COLUMNS.values(), "against", "steps"]
SETTING_COLUMNS = [
    *("cell", *PROTECTION, "encoders", "purifier", "stage1_steps", "stage2_steps", "weights", *JUDGES),
    *("threshold", "approximate", "attacked", "impostor", "base_cloner", "budget", "seed", "fitted_on"),
]
RESULT_COLUMNS = [
    *SETTING_COLUMNS,
    *("clip", "speaker", "draw", "counted", "similarity", "accepted", "voice_similarity", "voice_match"),
    *("other_clips_similarity", "other_clips_accepted", "snr", "stoi", "mos", "content", "decoy"),
    *("alignment_problem", "recognised", "false_accepts", "strangers"),
]
OF_ALL_CLIPS = ["voice_match", "voice_similarity", "snr", "stoi", "mos"]
MEANS = ["dsva_any_draw", "dsva_other_clips", "similarity", *OF_ALL_CLIPS]
COUNTS = ["clips", "clips_left_out", "clips_unaligned", "clips_recognised", "clips_of_unknown_speakers"]
SUMMARY_COLUMNS = [
    *(*SETTING_COLUMNS, "measure", "dsva", "dsva_low", "dsva_high", "false_accepts", *MEANS, "separation"),
    *("draws", "speakers", *COUNTS, "dsva_worst_purifier", "best_move", "dsva_best_move"),
    *("dsva_best_move_low", "dsva_best_move_high", "false_accepts_best_move", "voice_match_best_move"),
    *("dsva_any_move", "dsva_any_move_low", "dsva_any_move_high", "false_accepts_any_move", "clips_skipped"),
]
TEXT_COLUMNS = {
    *(*CONDITION, "method", "gradient", "against", "encoders", "weights", "impostor", "base_cloner"),
    *("budget", "clip", "speaker", "content", "decoy", "alignment_problem"),
}
WHOLE_COLUMNS = {"eot", "steps", "seed", "draw", "counted", "accepted", "false_accepts", "strangers"}


class Findings(NamedTuple):
    """In its frames, text that is missing is "". A row `is_named` unless the impostor added its condition."""

    folder: Path
    record: dict[str, Any]
    moves: DataFrame
    """A row for each condition, and so for each seed."""
    pooled: DataFrame
    """The same with seeds pooled within speakers, under the name of the first seed's cell."""
    curves: Curves
    """Of the cells of `pooled`."""
    warnings: list[str]
    """Of what is damaged or unfinished."""

    @property
    def is_whole(self) -> bool:
        return not self.warnings


# Reading


def read_findings(path: Path, each_batch: Callable[[DataFrame], None] = lambda attempts: None) -> Findings:
    """A condition that lacks some of its clips is left out, with a warning."""
    reader = Reader(path)
    conditions, sums = added_up(in_batches(reader.groups()), each_batch)
    conditions = labelled(conditions).assign(
        separation=[reader.separations.get(tuple(key), np.nan) for key in conditions[CONDITION].to_numpy()],
        clips_skipped=len(reader.record.get("skipped", ())),
    )
    moves = summarise(conditions, sums)
    pooled = moves if conditions.seed.nunique() == 1 else summarise(*with_seeds_pooled(conditions, sums))
    return Findings(
        path, reader.record, moves, pooled, mean_curves(conditions, reader.cells), reader.warnings
    )


class Reader:
    """Goes through a run's rows, marks those that count, and takes out their voices, which are large."""

    def __init__(self, path: Path) -> None:
        self.path, self.record, contents = path, read_record(path), RunFolder(path).contents()
        if len(contents.settings_keys) > 1:
            raise InputError(f"{path}: its cells folder holds the results of different runs; keep them apart")
        self.cells = dict(sorted(contents.cells.items(), key=lambda item: cell_order(item[1].first_row)))
        self.faults = [f"{file}: {fault}" for file, fault in contents.faults.items()]
        self.warnings = [
            f"{f}, so it is left out. The command that made this run mends it." for f in self.faults
        ]
        self.unclonable, self.has_named = set[tuple[Any, ...]](), False
        self.separations: dict[tuple[str, ...], float] = {}

    def groups(self) -> Iterator[list[Row]]:
        """Each holds all that one cell has of some clips."""
        seeds_with_control = set()
        for name, cell in self.cells.items():
            first, (whole, unfinished) = cell.first_row, cell.purifiers()
            if is_clean(first) and NONE in whole:
                seeds_with_control.add(first["seed"])
            is_scorable = first["seed"] in seeds_with_control or first["cloner"] == FINISHED
            if unfinished or not (is_scorable and whole >= set(cell.suite)):
                self.warnings.append(
                    f"{name}: unfinished conditions are left out. The same command resumes them."
                )
            if is_scorable:
                yield from self.groups_of(name, whole)
        if not self.has_named:
            ending = f"{self.path}: has no finished results; the command that made it resumes it"
            raise InputError("; ".join([*self.faults, ending]))

    def groups_of(self, name: str, purifiers: set[str]) -> Iterator[list[Row]]:
        """As in the paper, a clip counts for a cloner and verifier only if its clean clone is accepted."""
        cell, voices = self.cells[name], defaultdict[tuple[str, ...], Any](lambda: defaultdict(int))
        asked = self.record.get("asked", {}).get(name, purifiers)
        added = set(self.record["settings"].get("added by the impostor", ()))
        has_verdict = bool(cell.suite) and purifiers >= set(cell.suite)
        for rows in cell.rows(purifiers):
            failed = (
                row for row in rows if is_clean(row) and row["purifier"] == NONE and not row["accepted"]
            )
            self.unclonable.update(map(itemgetter("seed", "clip", *JUDGES), failed))
            for row in rows:
                row["counted"] = itemgetter("seed", "clip", *VERDICT_JUDGES)(row) not in self.unclonable
                row["is_named"] = row["purifier"] in asked and added.isdisjoint(itemgetter(*JUDGES)(row))
                row["has_verdict"], row["false_accepts"] = has_verdict, len(row["accepted_as"])
                self.has_named |= row["is_named"]
                if (voice := row.pop("voice")) and row["speaker"] != UNKNOWN:
                    voices[itemgetter(*CONDITION)(row)][row["speaker"]] += np.array([1, *voice])
            yield rows
        self.separations |= {key: separation(list(speakers.values())) for key, speakers in voices.items()}


def is_clean(row: Row) -> bool:
    return row["method"] == CLEAN and bool(row["budget"]) and not row["steps"]


def budget_parts(budget: str | None) -> tuple[str, float]:
    kind, _, amount = (budget or "~ nan").rpartition(" ")  # the tilde sorts audio without one last
    return kind, float(amount)


def cell_order(row: Row) -> tuple[Any, ...]:
    """Clean first, since it decides which clips count. Then by budget, with the controls before the grid."""
    kind, amount = budget_parts(row["budget"])
    rank = (not is_clean(row), kind, np.nan_to_num(amount), row["steps"] > 0, row["eot"] > 0)
    names = ("method", "gradient", "eot", "steps")
    return *rank, *(row[name] for name in names), row["against"] != "phonepure", row["against"], row["seed"]


def in_batches(groups: Iterable[list[Row]]) -> Iterator[DataFrame]:
    """Small groups are joined, since pandas takes as long over ten rows as over a thousand."""
    batch: list[Row] = []
    for rows in groups:
        batch += rows
        if len(batch) >= BATCH_ROWS:
            yield as_attempts(batch)
            batch = []
    if batch:
        yield as_attempts(batch)


def as_attempts(rows: Sequence[Row]) -> DataFrame:
    def column(name: str) -> Any:
        values = [row.get(name) for row in rows]
        if name in TEXT_COLUMNS:
            return [value or "" for value in values]
        return np.array(values, int if name in WHOLE_COLUMNS else float)

    as_they_are = {name: [row[name] for row in rows] for name in ("accepted_as", "is_named", "has_verdict")}
    return DataFrame({name: column(name) for name in (*RESULT_COLUMNS, "has_audio")} | as_they_are)


# Adding up


def added_up(batches: Iterable[DataFrame], take: Callable[[DataFrame], None]) -> tuple[DataFrame, DataFrame]:
    """The conditions with their counts of clips, and their sums for each speaker."""
    conditions: DataFrame = None
    finished, sums = [], None
    for attempts in batches:
        take(attempts)
        settings = pd.concat([conditions, attempts[[*SETTING_COLUMNS, "is_named", "has_verdict"]]])
        fewest = settings.groupby(CONDITION).fitted_on.transform("min")
        conditions = settings.assign(fitted_on=fewest.to_numpy()).drop_duplicates(
            CONDITION, ignore_index=True
        )
        if attempts.has_verdict.any():
            attempts = pd.concat([any_move(attempts[attempts.has_verdict]), attempts], ignore_index=True)
        sums = pd.concat([sums, terms(attempts)]).groupby([*CONDITION, "speaker"]).sum()
        is_open = sums.index.get_level_values("cell") == attempts.cell.iloc[-1]
        finished.append(sums[~is_open])
        sums = sums[is_open]
    sums = pd.concat([*finished, sums])
    totals = sums.groupby(CONDITION).sum()
    counts = totals[COUNTS].assign(draws=totals.draws // (totals.clips + totals.clips_left_out))
    return conditions.join(counts.astype(int), on=CONDITION), sums


def any_move(attempts: DataFrame) -> DataFrame:
    """An attempt for each clip and draw, which is accepted if the clone of any move is."""
    trial = [*VERDICT, "clip", "speaker", "counted", "strangers"]
    tries = attempts[[*trial, "purifier", "cloner", "accepted", "accepted_as"]]
    draws = tries.groupby([*CONDITION, "clip"]).accepted.transform("size")
    # A move without randomness has one draw, which stands for all.
    tries = tries.loc[tries.index.repeat(draws.max() // draws)]
    tries = tries.assign(draw=tries.groupby([*CONDITION, "clip"]).cumcount())
    by_trial = tries.explode("accepted_as").groupby([*trial, "draw"], as_index=False)
    joined = by_trial.agg(accepted=("accepted", "max"), false_accepts=("accepted_as", "nunique"))
    return joined.assign(purifier=ANY_MOVE, cloner=joined.base_cloner)


def terms(attempts: DataFrame) -> DataFrame:
    """What each attempt adds to the sums. A mean is the sum of its column over that of `n_` and its name."""
    draws = attempts.groupby([*CONDITION, "clip"]).accepted
    is_first, counted = draws.cumcount() == 0, attempts.counted == 1
    of_counted = attempts[["similarity", "false_accepts", "strangers"]].assign(
        dsva=attempts.accepted,
        dsva_any_draw=draws.transform("max").where(is_first),
        dsva_other_clips=attempts.other_clips_accepted,
    )
    values = of_counted.where(counted, axis=0).join(attempts[OF_ALL_CLIPS])
    counts = {
        "clips": counted,
        "clips_left_out": ~counted,
        "clips_unaligned": attempts.alignment_problem != "",
        "clips_recognised": attempts.recognised == 1,
        "clips_of_unknown_speakers": attempts.speaker == UNKNOWN,
    }
    columns = [values, values.notna().add_prefix("n_"), DataFrame(counts).mul(is_first, axis=0)]
    index = pd.MultiIndex.from_frame(attempts[[*CONDITION, "speaker"]])
    return pd.concat(columns, axis=1).assign(draws=1).astype(float).set_index(index)


def separation(speakers: Sequence[np.ndarray]) -> float:
    """The mean cosine distance between speakers, from each one's count of voices followed by their sum."""
    if len(speakers) < 2:
        return np.nan
    sums = np.array(speakers)
    across_speakers = np.square(sums.sum(0)) - np.square(sums).sum(0)
    return float(1 - across_speakers[1:].sum() / across_speakers[0])


def first_seeds_cells(conditions: DataFrame) -> dict[str, str]:
    """For each cell, the one that stands for it and for those that differ from it only in their seed."""
    firsts = conditions.groupby([*PROTECTION, "budget"], dropna=False).cell.transform("first")
    return dict(zip(conditions.cell, firsts, strict=True))


def with_seeds_pooled(conditions: DataFrame, sums: DataFrame) -> tuple[DataFrame, DataFrame]:
    cells = first_seeds_cells(conditions)
    rules: dict[str, Any] = dict.fromkeys(conditions.columns.drop(CONDITION), "first")
    rules |= dict.fromkeys([*COUNTS, "is_named", "has_verdict"], "max")
    rules |= {"separation": "mean", "fitted_on": "min", "seeds": ", ".join}
    by_condition = conditions.assign(cell=conditions.cell.map(cells)).groupby(CONDITION, sort=False)
    pooled_sums = sums.rename(cells, level="cell").groupby(sums.index.names).sum()
    return by_condition.agg(rules).reset_index(), pooled_sums


def mean_curves(conditions: DataFrame, cells: dict[str, StoredCell]) -> Curves:
    """Over seeds. A protection that attacks no encoder has no similarity."""
    by_seed: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for cell, first in first_seeds_cells(conditions).items():
        for name, curve in cells[cell].curves().items():
            if np.isfinite(curve).any():
                by_seed[first][name].append(curve)
    return {
        cell: {name: np.mean(seeds, 0).tolist() for name, seeds in curves.items()}
        for cell, curves in by_seed.items()
    }


# The measures


def summarise(conditions: DataFrame, sums: DataFrame) -> DataFrame:
    """Each condition gains its measures, and its cell's verdict if the cell has faced a whole suite."""
    totals = sums.groupby(CONDITION).sum()
    measures = DataFrame({name: totals[name] / totals[f"n_{name}"] for name in ("dsva", *MEANS)})
    measures = measures.assign(hits=totals.dsva, trials=totals.n_dsva)
    measures["false_accepts"] = totals.false_accepts / totals.strangers
    by_speaker = DataFrame({"hits": sums.dsva, "trials": sums.n_dsva}).query("trials > 0")
    groups = by_speaker.reset_index(CONDITION).groupby(CONDITION)[["hits", "trials"]]
    intervals = {condition: interval_over(speakers) for condition, speakers in groups}
    measures[["speakers", "dsva_low", "dsva_high"]] = [
        intervals.get(condition, (0, np.nan, np.nan)) for condition in measures.index
    ]
    table = conditions.join(measures.astype({"speakers": int}), on=CONDITION)
    table["measure"] = [MEASURE_NAMES.get(verifier, "SVA") for verifier in table.verifier]
    table["dsva_worst_purifier"] = table.groupby(["cell", *JUDGES]).dsva.transform("max")

    names = {"dsva": "dsva_{}", "dsva_low": "dsva_{}_low", "dsva_high": "dsva_{}_high"}
    names["false_accepts"] = "false_accepts_{}"

    def as_verdict(rows: DataFrame, kind: str) -> DataFrame:
        return rows[list(names)].rename(columns=lambda column: names[column].format(kind))

    judged = table[table.has_verdict]
    best, highest = best_moves(judged).set_index(VERDICT), judged.groupby(VERDICT)
    verdicts = as_verdict(best, "best_move").assign(best_move=best.move).reindex(highest.size().index)
    # Any move might be the best on other speakers, so the interval reaches as high as any of theirs.
    verdicts["dsva_best_move_high"] = highest.dsva_high.max()
    verdicts["voice_match_best_move"] = highest.voice_match.max()
    any_moves = measures[measures.index.get_level_values("purifier") == ANY_MOVE].droplevel("purifier")
    table = table.join(verdicts, on=VERDICT)
    table = table.join(as_verdict(any_moves, "any_move").rename_axis(VERDICT), on=VERDICT)
    return table.assign(best_move=[move if pd.notna(move) else "" for move in table.best_move])


def best_moves(conditions: DataFrame) -> DataFrame:
    """For each cell and pair of judges, the row whose clones pass most often, and then are most alike."""
    ranked = conditions.dropna(subset="dsva").sort_values(["dsva", "similarity"], ascending=False)
    return ranked.drop_duplicates(VERDICT).sort_index()


# Naming and picking rows


def move_name(row: Row) -> str:
    return row["purifier"] if row["cloner"] == row["base_cloner"] else f"{row['purifier']}, {row['cloner']}"


def labelled(conditions: DataFrame) -> DataFrame:
    """Adds what tables, plots and checks tell rows apart by."""
    is_control = (conditions.budget != "") & (conditions.steps == 0)
    kinds, amounts = zip(*map(budget_parts, conditions.budget), strict=True)
    # A method's default may differ between EOT sizes, which alone makes no axis of the steps.
    optimised = conditions.steps.where(conditions.steps > 0)
    is_chosen = optimised.groupby([conditions.method, conditions.eot]).transform("nunique") > 1
    conditions = conditions.assign(
        is_control=is_control,
        is_clean=is_control & (conditions.method == CLEAN),
        steps_vary=is_chosen.groupby(conditions.method).transform("any") & (conditions.steps > 0),
        budget_kind=kinds,
        budget_amount=amounts,
        move=list(map(move_name, conditions[["purifier", "cloner", "base_cloner"]].to_dict("records"))),
        seeds=conditions.get("seeds", conditions.seed.astype(str)),
    )
    return conditions.assign(label=labels(conditions))


def labels(conditions: DataFrame, *omitted: str) -> Series:
    """Each row's protection in words, without the `omitted` ones of against, steps, eot and budget."""

    def label(row: Any) -> str:
        is_plain = "against" in omitted or row.against in (NONE, "phonepure")
        gradient = "approximate" if row.approximate == 1 else row.gradient
        parts = {
            "method": row.method + " (given)" * (row.method == CLEAN and not row.budget),
            "gradient": row.steps and gradient + ("" if is_plain else f" against {row.against}"),
            "steps": row.steps_vary and f"{row.steps} step{'s' * (row.steps > 1)}",
            "eot": row.eot and f"EOT {row.eot}",
            "budget": not row.is_clean and row.budget,
        }
        return ", ".join(part for name, part in parts.items() if part and name not in omitted)

    rows = conditions[[*PROTECTION, "approximate", "budget", "steps_vary", "is_clean"]].itertuples()
    return Series(list(map(label, rows)), conditions.index, str)


def matching(conditions: DataFrame, columns: dict[str, Any]) -> DataFrame:
    """The rows that have these values: those that the user named, or else those that the impostor added."""
    for name, value in columns.items():
        if name not in SUMMARY_COLUMNS:
            return conditions[:0]
        column = conditions[name]
        conditions = conditions[column.isna() | (column == "") if value is None else column == value]
    return conditions[conditions.is_named] if conditions.is_named.any() else conditions
