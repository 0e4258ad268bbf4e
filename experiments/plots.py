"""Plots of dSVA against EOT size and against budget."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robust.experiments.cells import CLEAN
from robust.experiments.summary import Row, cell_of, grouped
from robust.experiments.table import provenance
from robust.files import replacing

AXIS_NAMES = {"eot": "EOT size", "eps": "Budget (eps)"}
PANEL_ROWS = {"phonepure": "after PhonePuRe", "none": "unpurified"}


def save_plots(summary: Sequence[Row], folder: Path) -> None:
    rows = [row for row in summary if row["dsva"] is not None]
    if not rows:
        return
    for along, across in (("eot", "eps"), ("eps", "eot")):
        figure = plot(rows, along, across)
        with replacing(folder / f"dsva_vs_{along}.png") as scratch:
            figure.savefig(scratch, dpi=100)


def plot(rows: Sequence[Row], along: str, across: str) -> Figure:
    """A column of panels for each value of `across`. Controls have 0 there, and appear in all of them."""
    values = sorted({row[across] for row in rows} - {0}) or [0]
    labels = list(dict.fromkeys(cell_of(row).label for row in rows))
    figure = Figure((max(7, 3.2 * len(values)), 6), layout="constrained")
    grid = figure.subplots(len(PANEL_ROWS), len(values), sharex=True, sharey=True, squeeze=False)
    for panels, (purifier, caption) in zip(grid, PANEL_ROWS.items(), strict=True):
        panels[0].set(ylabel=f"dSVA {caption}", ylim=(-0.04, 1.04))
        for axes, value in zip(panels, values, strict=True):
            shown = [row for row in rows if row["purifier"] == purifier and row[across] in (0, value)]
            for line in grouped(shown, ["method", "gradient"]).values():
                label = cell_of(line[0]).label
                draw_line(axes, line, along, label, f"C{labels.index(label)}")
    ticks = sorted({row[along] for row in rows} - {0})
    for top, bottom, value in zip(grid[0], grid[-1], values, strict=True):
        top.set_title(f"{AXIS_NAMES[across]} {value:g}")
        bottom.set_xlabel(AXIS_NAMES[along])
        bottom.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    legend = {line.get_label(): line for axes in grid[0] for line in axes.get_lines()}
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=3 if len(values) < 3 else 5
    )
    figure.suptitle(f"{provenance(rows[0])}\nBars are 95% intervals.", fontsize=10, parse_math=False)
    return figure


def draw_line(axes: Axes, rows: Sequence[Row], along: str, label: str, colour: str) -> None:
    if rows[0][along] == 0:
        axes.axhline(rows[0]["dsva"], color=colour, ls=":" if label == CLEAN else "--", label=label)
        return
    rows = sorted(rows, key=lambda row: row[along])
    x, dsva, low, high = ([row[key] for row in rows] for key in (along, "dsva", "dsva_low", "dsva_high"))
    axes.plot(x, dsva, "o-" if rows[0]["eot"] else "s--", color=colour, label=label)
    axes.vlines(x, low, high, color=colour, alpha=0.3, linewidth=5)
