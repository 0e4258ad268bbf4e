"""Signs that an evaluation says more about its attack than about the purifier."""

from collections.abc import Iterator
from typing import Any

from pandas import DataFrame

from robust.experiments.report.summary import JUDGES, VERDICT_JUDGES, Curves
from robust.experiments.sweep.plan import BUDGET_COLUMNS, NOISE

FEW_STEPS = 8
STILL_FALLING = 0.03
CHANCE = 0.02  # in mean similarity


def warnings_for(conditions: DataFrame, curves: Curves) -> list[str]:
    """Each protection is judged where it aimed: under its own purifier, by a verifier that it attacked.

    One that attacks no encoder aims at every verifier.
    """
    scored = conditions.dropna(subset="dsva")
    is_target = (scored.attacked == 1) | ((scored.steps > 0) & (scored.encoders == ""))
    aimed = scored[is_target & (scored.purifier == scored.against) & (scored.cloner == scored.base_cloner)]
    warnings = [*unconverged(conditions, curves), *matched_by_noise(aimed, scored), *worse_with_more(aimed)]
    warnings += [*masked_gradients(aimed, scored), *unequal_moves(conditions)]
    warnings += [
        f"{verifier} accepts no clean clone by {cloner}, so there is nothing for a protection to prevent."
        for (cloner, verifier), count in conditions.groupby(VERDICT_JUDGES).dsva.count().items()
        if not count
    ]
    return list(dict.fromkeys(warnings))


def beside(rows: DataFrame, rivals: DataFrame, *shared: str) -> Iterator[Any]:
    """Each row with each rival that has the same purifier, judges and `shared` columns."""
    return rows.merge(rivals, on=["purifier", *JUDGES, *shared], suffixes=("", "_rival")).itertuples()


def unconverged(conditions: DataFrame, curves: Curves) -> Iterator[str]:
    for cell, label in conditions[["cell", "label"]].drop_duplicates().to_numpy():
        if cell not in curves:
            continue
        steps, similarity = max(map(len, curves[cell].values())), curves[cell].get("similarity", [])
        if steps < FEW_STEPS:
            yield f"{label}: the attack has not converged in so few steps. Raise --steps."
        elif eighth := len(similarity) // 8:
            fall = (sum(similarity[-2 * eighth : -eighth]) - sum(similarity[-eighth:])) / eighth
            if fall > STILL_FALLING:
                yield f"{label}: the attack has not converged: it was still gaining. Raise --steps."


def matched_by_noise(aimed: DataFrame, scored: DataFrame) -> Iterator[str]:
    for row in beside(aimed, scored[scored.is_control & (scored.method == NOISE)], "budget"):
        if row.dsva_rival <= row.dsva:
            yield (
                f"{row.label}: random noise of that budget does as well "
                f"({row.dsva_rival:.2f} against {row.dsva:.2f}, purifier {row.purifier})."
            )


def masked_gradients(aimed: DataFrame, scored: DataFrame) -> Iterator[str]:
    """A true gradient should beat BPDA with as many draws, and beat ignoring the purifier."""
    controls = set(scored[scored.gradient == "none"][["method", "steps"]].itertuples(index=False, name=None))
    for row in beside(aimed[aimed.gradient == "exact"], scored, "method", "budget"):
        rival = row.gradient_rival, row.eot_rival, row.against_rival, row.steps_rival
        is_bpda = rival == ("bpda", row.eot, row.against, row.steps)
        # A large EOT size has fewer steps by default than its control.
        is_control = row.gradient_rival == "none" and (
            row.steps_rival == row.steps or (row.method, row.steps) not in controls
        )
        is_no_better = row.dsva >= row.dsva_rival and row.similarity > row.similarity_rival - CHANCE
        if (is_bpda or is_control) and is_no_better:
            yield (
                f"{row.label}: does no better than {'BPDA' if is_bpda else 'not adapting'} "
                f"(similarity {row.similarity:.2f} against {row.similarity_rival:.2f}). "
                "The purifier's gradient may mislead, so do not take this for robustness."
            )


def worse_with_more(aimed: DataFrame) -> Iterator[str]:
    """Which way a user's own kind of budget grows is not known."""
    rows = aimed[aimed.budget_kind.isin(list(BUDGET_COLUMNS))]
    rows = rows.assign(room=rows.budget_amount.mask(rows.budget_kind == "snr", -rows.budget_amount))
    for row in beside(rows, rows, "method", "gradient", "eot", "steps", "budget_kind"):
        if row.room > row.room_rival and row.similarity > row.similarity_rival + CHANCE:
            yield f"{row.label}: this larger budget does worse than {row.budget_rival}."


def unequal_moves(conditions: DataFrame) -> Iterator[str]:
    judged = conditions[conditions.impostor != ""]
    cells = judged.groupby("purifier").cell.nunique()
    if partial := list(cells.index[cells < judged.cell.nunique()]):
        yield f"Only some cells have faced {', '.join(partial)}, so verdicts may not compare."
