"""A sweep's summary in the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from robust.experiments.impostor import PURIFIERS
from robust.experiments.summary import CELL, Row, cell_of, grouped

WIDTH = 112


def provenance(row: Row) -> str:
    return f"Purifier weights: {row['weights']}. Cloner: {row['cloner']}. Verifier: {row['verifier']}."


def figure(value: float | None, digits: int = 2) -> str:
    return "-" if value is None or value == float("inf") else f"{value:.{digits}f}"


def print_summary(summary: Sequence[Row]) -> None:
    last = summary[-1]
    table = Table("Protection", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    headings = ("eps", "EOT", "dSVA: no\npurifier", "after\nstage 1", "after PhonePuRe\n(95% interval)")
    more = (f"any of\n{last['draws']} draws", "other\nclips", "purified\nsimilarity", "SNR\n(dB)", "STOI")
    for heading in headings + more:
        table.add_column(heading, justify="right")
    for rows in grouped(summary, CELL).values():
        plain, first, full = (next(row for row in rows if row["purifier"] == name) for name in PURIFIERS)
        cell = cell_of(full)
        table.add_row(
            cell.label,
            f"{cell.eps:g}",
            str(cell.eot or "-"),
            figure(plain["dsva"]),
            figure(first["dsva"]),
            f"{figure(full['dsva'])} ({figure(full['dsva_low'])}-{figure(full['dsva_high'])})",
            figure(full["dsva_any_draw"]),
            figure(full["dsva_other_clips"]),
            figure(full["voice_similarity"], 3),
            figure(full["snr"], 1),
            figure(full["stoi"]),
        )
    Console(width=WIDTH).print(table)
    print(provenance(last), "That verifier's encoder is the one attacked.")
    print("Lower dSVA is stronger protection, and a protection is only as good as its highest dSVA.")
    print(f"Clips counted: {last['clips']}. Left out, as their clean clone fails: {last['clips_left_out']}.")
    if unaligned := max(row["clips_unaligned"] for row in summary):
        print(f"Up to {unaligned} clips of a cell were purified without phones: results.csv says why.")
