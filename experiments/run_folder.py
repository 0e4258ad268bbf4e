"""What a sweep stores: its finished cells, and the tables made from them."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path

from robust.experiments.cells import CLEAN, NOISE, Cell
from robust.experiments.summary import Row, cell_of, summarise, with_counted
from robust.files import replacing, write_text


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def audio(self, cell: Cell) -> Path:
        return self.path / "audio" / cell.name

    def cell_file(self, cell: Cell) -> Path:
        return self.path / "cells" / f"{cell.name}.json"

    def is_finished(self, cell: Cell) -> bool:
        return self.cell_file(cell).exists()

    def finish(self, cell: Cell, rows: Sequence[Row]) -> None:
        write_text(self.cell_file(cell), json.dumps(rows))

    def write_tables(self) -> list[Row]:
        """Write every finished cell, controls first, and return the summary."""
        files = (self.path / "cells").glob("[!.]*.json")
        rows = [row for file in files for row in json.loads(file.read_text(encoding="utf-8"))]
        rows.sort(
            key=lambda row: (row["eps"], row["method"] not in (CLEAN, NOISE), row["eot"] > 0, cell_of(row))
        )
        results = with_counted(rows)
        summary = summarise(results)
        write_csv(self.path / "results.csv", results)
        write_csv(self.path / "summary.csv", summary)
        return summary


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows([csv_field(row[column]) for column in rows[0]] for row in rows)


def csv_field(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would run such a file name as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
