"""The verdict and the tables that a run is read through, with the De-AntiFake paper's figures beside ours.

Every function takes rows of `Findings.pooled`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from pandas import DataFrame, Series

from robust.defenses.catalog import NONE, weights_label
from robust.experiments.report.formats import Table, figure
from robust.experiments.report.summary import JUDGES, VERDICT_JUDGES, best_moves, labels
from robust.experiments.sweep.plan import FINISHED
from robust.experiments.sweep.scoring import SECOND_VERIFIER

PARTIAL_PURIFIERS = (NONE, "stage1")
AVERAGE = "average"  # in the cloner's place, among the paper's figures
PAPER_EOT, PAPER_FLOOR = 15, 0.8  # all that its text gives of the adaptive figure
PAPER_NOTE = (
    "The paper's figures are for its own weights and DiffVC, at eps 0.01 in its code. "
    f"Its text gives none for an EOT size other than {PAPER_EOT}."
)


# What the paper found


@cache
def paper_figures() -> dict[tuple[str, ...], float]:
    """Its Tables 1, 2, 4, 5 and 6, by method, cloner, purifier and verifier."""
    figures = pd.read_csv(Path(__file__).with_name("paper_figures.csv"), index_col=[0, 1, 2])
    return figures.stack(future_stack=True).dropna().to_dict()


def published(row: Any, cloner: str) -> float | None:
    """The paper's figure for this cloner if it has one, and else its average over cloners."""
    keys = [(row.method, name, row.purifier, row.verifier) for name in (cloner, AVERAGE)]
    known = [paper_figures()[key] for key in keys if row.gradient == "none" and key in paper_figures()]
    return next(iter(known), None)


def paper_levels(rows: DataFrame) -> dict[int, float]:
    """Its dSVA by EOT size, if the rows repeat its adaptive experiment. The one at `PAPER_EOT` is a floor."""
    is_repeated = (rows.method == "attackvc") & rows.gradient.isin(["bpda", "adjoint"])
    is_repeated &= (rows.against == "phonepure") & (rows.purifier == "phonepure") & (rows.verifier == "ge2e")
    unadapted = paper_figures()["attackvc", "diffvc", "phonepure", "ge2e"]
    return {0: unadapted, PAPER_EOT: PAPER_FLOOR} if is_repeated.any() else {}


# Words


def provenance(rows: DataFrame) -> str:
    """Of one verifier's rows."""
    weights, first = weights_label(rows.weights.unique()), rows.iloc[0]
    text = f"Purifier weights: {weights}. " if weights else ""
    text += f"Cloner: {first.cloner}. Verifier: {first.verifier}, at {first.threshold:.3g}."
    text += f" That verifier {attack_note(rows)}."
    seeds = sorted({int(seed) for seeds in rows.seeds for seed in seeds.split(", ")})
    if len(seeds) > 1:
        text += f" Seeds {', '.join(map(str, seeds))} are pooled within speakers"
        text += "." if rows.seeds.nunique() == 1 else ", though not every condition has them all."
    return text


def attack_note(rows: DataFrame) -> str:
    attacked = rows.attacked[~rows.is_control]
    if (attacked == 1).any():
        return "was attacked"
    return "may have been attacked" if attacked.isna().any() else "was not attacked"


def unattacked(conditions: DataFrame) -> list[str]:
    """Verifiers that no cell attacked. What another tool attacked is not known, so then only ours will do."""
    return [
        name
        for name, rows in conditions.groupby("verifier", sort=False)
        if (note := attack_note(rows)) == "was not attacked"
        or (name == SECOND_VERIFIER and note != "was attacked")
    ]


def notes(rows: DataFrame) -> list[str]:
    first = rows.iloc[0]
    counts = {
        "Clips": rows.clips.max(),
        "Speakers": rows.speakers.max(),
        "Left out, as their clean clone fails": first.clips_left_out,
        "Skipped as bad": first.clips_skipped,
        "Of unknown speakers": rows.clips_of_unknown_speakers.max(),
        "Recognised, for want of a transcript that fits": rows.clips_recognised.max(),
    }
    lines = [
        provenance(rows),
        f"Lower {first.measure} is stronger protection, and a protection is only as good as its highest.",
        " ".join(f"{name}: {count}." for name, count in counts.items() if count or name == "Clips"),
    ]
    if unaligned := rows.clips_unaligned.max():
        lines.append(
            f"Up to {unaligned} clips of a cell had trouble with their words or phones: results.csv says why."
        )
    if (rows.approximate == 1).any():
        lines.append(
            "An approximate gradient holds a part of the purifier fixed, and so is not checked as exact."
        )
    return lines + [
        f"{method} shares its perturbation. Each clip's was fitted to {fewest:g} or more other clips."
        for method, fewest in rows.groupby("method").fitted_on.min().dropna().items()
    ]


def verdict_groups(conditions: DataFrame) -> list[DataFrame]:
    """All the moves' rows, for each cloner and verifier that the user named."""
    return [rows for _, rows in conditions.groupby(VERDICT_JUDGES, sort=False) if rows.is_named.any()]


def verdict(conditions: DataFrame) -> str:
    """A sentence for each cloner and verifier that the user named."""
    return " ".join(map(verdict_sentence, verdict_groups(conditions)))


def verdict_sentence(rows: DataFrame) -> str:
    first = rows.iloc[0]
    best = best_moves(rows[rows.has_verdict] if first.impostor else rows)
    protections, judges = best[~best.is_control], f"cloner {first.base_cloner}, verifier {first.verifier}"
    if protections.empty:
        cause = "no protection has been scored in full" if rows.clips.any() else "no clean clone is accepted"
        return f"There is no verdict for {judges}: {cause}."
    lowest, count = protections.sort_values(["dsva", "similarity"]).iloc[0], len(protections)
    high = rows.dsva_high[rows.cell == lowest.cell].max()
    result = f"{first.measure} {lowest.dsva:.2f} (95% interval {lowest.dsva_low:.2f}-{high:.2f})"
    result += f", the lowest of {count}" * (count > 1)
    result += "".join(f", against {dsva:.2f} unprotected" for dsva in best.dsva[best.is_clean])
    pooled = f", seeds {lowest.seeds} pooled" * ("," in lowest.seeds)
    result += f" ({judges}, {lowest.speakers} speaker{'s' * int(lowest.speakers > 1)}{pooled})."
    if first.cloner == FINISHED:
        return f'The finished clones "{lowest.label}" have {result}'
    move = "the impostor's best move" if first.impostor else "the best purifier tried"
    caveat = "" if first.impostor else " It has not faced the standard impostor."
    return f'Under {move} ({lowest.move}), "{lowest.label}" leaves {result}{caveat}'


# Columns


def figures(values: Iterable[float], digits: int = 2) -> list[str]:
    return [figure(value, digits) for value in values]


def intervals(rows: DataFrame, column: str = "dsva") -> list[str]:
    return [
        "-" if pd.isna(share) else f"{share:.2f} ({low:.2f}-{high:.2f})"
        for share, low, high in rows[[column, f"{column}_low", f"{column}_high"]].to_numpy()
    ]


def cell_columns(cells: DataFrame) -> dict[str, Iterable[str]]:
    return {
        "Protection": labels(cells, "eot", "budget"),
        "Budget": cells.budget.mask(cells.is_clean | (cells.budget == ""), "-"),
        "EOT": [str(size or "-") for size in cells.eot],
    }


def cost_columns(cells: DataFrame) -> dict[str, Iterable[str]]:
    return {"SNR (dB)": figures(cells.snr, 1), "STOI": figures(cells.stoi), "MOS": figures(cells.mos)}


def grid_table(title: str, grid: DataFrame, lines: list[str]) -> Table:
    """The name of its index heads the first column."""
    body = [[name, *texts] for name, texts in zip(grid.index, grid.to_numpy(), strict=True)]
    return Table(title, [grid.index.name, *grid.columns], body, lines)


# Tables


def tables_of(conditions: DataFrame) -> list[Table]:
    """The verdicts lead. The first table says so if no verifier was spared."""
    judged = [rows for rows in verdict_groups(conditions) if rows.impostor.iloc[0]]
    tables = [table for rows in judged for table in (verdict_table(rows, conditions), moves_table(rows))]
    tables += condition_tables(conditions[conditions.is_named])
    if not unattacked(conditions):
        tables[0].notes.append("This verdict has no verifier that is known not to have been attacked.")
    return tables


def verdict_table(rows: DataFrame, conditions: DataFrame) -> Table:
    """For one cloner and verifier, beside another verifier that was not attacked."""
    first, cells = rows.iloc[0], rows.drop_duplicates("cell")
    columns = cell_columns(cells) | {
        f"{first.measure}, best move (95% interval)": intervals(cells, "dsva_best_move"),
        "as other speakers": figures(cells.false_accepts_best_move),
        "That move": cells.best_move.replace("", "-"),
        f"{first.measure}, any move (95% interval)": intervals(cells, "dsva_any_move"),
        "as others, any move": figures(cells.false_accepts_any_move),
    }
    lines = [*notes(rows), "As other speakers: how often the same clones pass as someone else."]
    if second := next((name for name in unattacked(conditions) if name != first.verifier), None):
        beside = conditions[(conditions.verifier == second) & (conditions.base_cloner == first.base_cloner)]
        beside, other = beside.drop_duplicates("cell"), beside.iloc[0]
        columns[f"{second}: best move"] = figures(beside.dsva_best_move)
        columns[f"{second}: voice match"] = figures(beside.voice_match_best_move)
        lines.append(
            f"No protection was aimed at {second} (threshold {other.threshold:.3g}), which accepts the "
            f"clean clones of {other.clips} clips. Voice match tests the cloner's input, on all clips."
        )
    return Table.of(f"Verdict under the impostor {first.impostor}", columns, lines)


def moves_grid(rows: DataFrame) -> tuple[DataFrame, str]:
    """The dSVA of every protection under every move, for one cloner and verifier, and a note on it."""
    grid = rows.groupby(["label", "purifier"]).dsva.max().unstack()
    grid = grid.reindex(index=rows.label.unique(), columns=rows.purifier.unique())
    both = " Each figure is the higher of the converter's with and without its fit to GE2E."
    note = provenance(rows) + both * (rows.cloner.nunique() > 1)
    return grid.rename_axis(index="Protection", columns="Move"), note


def moves_table(rows: DataFrame) -> Table:
    """Its longer side runs down the page."""
    grid, note = moves_grid(rows)
    grid = grid.T if len(grid.columns) > len(grid) else grid
    return grid_table(f"{rows.measure.iloc[0]} by move", grid.map(figure), [note])


def swept_purifiers(rows: DataFrame) -> list[str]:
    """Those that a protection adapted to, or the one that a run without adaptive cells is about."""
    names = [name for name in rows.purifier.unique() if not name.startswith(PARTIAL_PURIFIERS)]
    return list(rows.against[rows.eot > 0].unique()) or (names if len(names) == 1 else [])


def condition_tables(named: DataFrame) -> Iterator[Table]:
    by_judges = [rows for _, rows in named.groupby(JUDGES, sort=False)]
    if named.cloner.iloc[0] == FINISHED:
        yield from map(finished_table, by_judges)
        return
    for rows in by_judges:
        swept = swept_purifiers(rows)
        yield from (sweep_table(rows, purifier) for purifier in swept if purifier in set(rows.purifier))
        if len(swept) != 1 or not rows.purifier.str.startswith((*PARTIAL_PURIFIERS, *swept)).all():
            yield benchmark_table(rows)
    for _, rows in named.groupby("verifier", sort=False):
        if rows.cloner.nunique() > 1:
            yield benchmark_table(rows)
        if len(swept_purifiers(rows)) != 1:
            is_shown = (rows.cloner == rows.cloner.iloc[0]) & (rows.is_clean | ~rows.is_control)
            yield distortion_table(rows[is_shown])
    if not swept_purifiers(by_judges[0]):
        cells = by_judges[0].drop_duplicates("cell")
        columns = {"Protection": cells.label, "Steps": [str(steps or "-") for steps in cells.steps]}
        yield Table.of("Cost to the listener", columns | cost_columns(cells), [])


def sweep_table(rows: DataFrame, purifier: str) -> Table:
    """A line for each cell that was scored under the purifier."""
    stage1 = "stage1".join(purifier.rsplit("phonepure", 1)).partition(",")[0].rstrip("@")
    cells, measure, lines = rows[rows.purifier == purifier], rows.measure.iloc[0], notes(rows)
    others = rows[rows.purifier != purifier].pivot(index="cell", columns="purifier", values="dsva")
    unpurified, after_stage1 = others.reindex(index=cells.cell, columns=[NONE, stage1]).to_numpy().T
    columns = cell_columns(cells) | {
        f"{measure}: no purifier": figures(unpurified),
        "after stage 1": figures(after_stage1),
        f"after {purifier} (95% interval)": intervals(cells),
    }
    if levels := paper_levels(cells):
        texts = {("none", 0): f"{levels[0]:g}"}
        texts |= {(gradient, PAPER_EOT): f"above {PAPER_FLOOR:g}" for gradient in ("bpda", "adjoint")}
        is_comparable = (cells.method == "attackvc") & cells.against.isin([NONE, purifier])
        columns["in the paper"] = [
            texts.get((gradient, eot), "-") if comparable else "-"
            for gradient, eot, comparable in zip(cells.gradient, cells.eot, is_comparable, strict=True)
        ]
        lines.append(PAPER_NOTE)
    columns |= {
        f"any of {rows.draws.max()} draws": figures(cells.dsva_any_draw),
        "other clips": figures(cells.dsva_other_clips),
        "purified similarity": figures(cells.voice_similarity, 3),
    }
    return Table.of(f"{measure} under {purifier}", columns | cost_columns(cells), lines)


def by_purifier(rows: DataFrame, texts: Callable[[DataFrame], Iterable[str]]) -> DataFrame:
    """A line for each purifier and a column for each protection. The clips of several cloners are pooled.

    Where a protection adapted to several purifiers in turn, each line shows the cell that adapted to it, and
    the other lines the highest dSVA of those cells.
    """
    totals = rows.groupby(["cell", "purifier"])[["hits", "trials"]].transform("sum")
    rows = rows.assign(
        dsva=totals.hits / totals.trials,
        column=labels(rows, "against").str.replace(", none", ""),
        is_aimed=rows.purifier == rows.against,
    )
    shown = rows.sort_values(["is_aimed", "dsva"], ascending=False).drop_duplicates(["purifier", "column"])
    grid = shown.assign(text=texts(shown)).pivot(index="purifier", columns="column", values="text")
    grid = grid.reindex(index=rows.purifier.unique(), columns=rows.column.unique())
    return grid.fillna("-").rename_axis("Purifier")


def benchmark_table(rows: DataFrame) -> Table:
    """For one verifier."""
    is_pooled, first = rows.cloner.nunique() > 1, rows.iloc[0]

    def beside_the_paper(row: Any) -> str:
        theirs = published(row, AVERAGE if is_pooled else row.cloner)
        return figure(row.dsva) if theirs is None else f"{figure(row.dsva)} [{figure(theirs)}]"

    grid = by_purifier(rows, lambda shown: list(map(beside_the_paper, shown.itertuples())))
    lines = [f"Pooled over the cloners above. Verifier: {first.verifier}."] if is_pooled else notes(rows)
    if any("[" in text for text in grid.to_numpy().flat):
        lines.append("In brackets: the paper's figure for this cloner, or else its average over cloners.")
    return grid_table(f"{first.measure} by purifier", grid, lines)


def distortion_table(rows: DataFrame) -> Table:
    def distances(shown: DataFrame) -> Series:
        return (1 - shown.voice_similarity).map(figure) + " / " + shown.separation.map(figure)

    note = "Cosine distances of the cloner's input: from its clean clip / from other speakers' inputs."
    return grid_table("Embedding distortion", by_purifier(rows, distances), [provenance(rows), note])


def finished_table(rows: DataFrame) -> Table:
    """Conditions whose folders have the same last name are also added up."""
    endings = rows.groupby("All " + rows.method.str.rpartition("/")[2], sort=False)
    totals = endings.agg({"hits": "sum", "trials": "sum", "voice_similarity": "mean"})[endings.size() > 1]
    lines = pd.concat([rows.set_index("method")[totals.columns], totals])
    columns = {
        "Condition": lines.index,
        "Accepted": [f"{hits:.0f}/{trials:.0f}" for hits, trials in lines[["hits", "trials"]].to_numpy()],
        rows.measure.iloc[0]: figures(lines.hits / lines.trials),
        "Input's similarity": figures(lines.voice_similarity, 3),
    }
    return Table.of("Finished clones", columns, [*notes(rows), "Every clone counts."])
