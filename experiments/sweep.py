"""Running a sweep's cells: protect, save, then purify, clone and verify what was saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.attacks.budget import allowed_range
from robust.attacks.descent import random_start
from robust.audio import read_audio
from robust.corpus import Clip, output_paths, save_clip
from robust.experiments.cells import NOISE, Cell
from robust.experiments.run_folder import RunFolder
from robust.experiments.scoring import Scorer
from robust.progress import Advance, progress_bar

# Rough times for a sample, which only pace the progress bar.
VIEW_COST = {"none": 0, "bpda": 2, "exact": 3.5}
ATTEMPT_COST = 14


@dataclass(frozen=True)
class Sweep:
    clips: Sequence[Clip]
    decoys: Sequence[Clip] | None
    common: Settings
    weights: str
    protector: Protector
    scorer: Scorer

    def run(self, cells: Sequence[Cell], folder: RunFolder) -> None:
        """Skips the cells that `folder` already has."""
        waiting = [cell for cell in cells if not folder.is_finished(cell)]
        work = sum(self.steps(cell) * step_cost(cell) + self.scoring_cost for cell in waiting)
        description = f"Cells to run: {len(waiting)} of {len(cells)}"
        with progress_bar(description, work * sum(len(clip.audio) for clip in self.clips)) as advance:
            for cell in waiting:
                self.run_cell(cell, folder, advance)
                folder.write_tables()

    @property
    def scoring_cost(self) -> float:
        return ATTEMPT_COST * (1 + 2 * self.scorer.impostor.draws)

    def steps(self, cell: Cell) -> int:
        return cell.settings(self.common).step_count if cell.is_optimised else 0

    def run_cell(self, cell: Cell, folder: RunFolder, advance: Advance) -> None:
        audio, rows = folder.audio(cell), []
        labels = {**cell.columns(), "steps": self.steps(cell), "weights": self.weights}
        decoys = [decoy.name for decoy in self.decoys or []] if cell.is_optimised else []
        protected = self.protect(cell, lambda samples: advance(samples * step_cost(cell)))
        for index, (clean, clip) in enumerate(zip(self.clips, protected, strict=True)):
            save_clip(clip, audio / "protected")
            saved = clip.with_audio(read_audio(output_paths(clip, audio / "protected")[0]))
            decoy = decoys[index] if decoys else None
            rows += [{**labels, **row, "decoy": decoy} for row in self.scorer.rows(clean, saved, audio)]
            advance(len(clip.audio) * self.scoring_cost)
        folder.finish(cell, rows)

    def protect(self, cell: Cell, advance: Advance) -> Iterable[Clip]:
        if cell.is_optimised:
            return self.protector.each_protected(self.clips, cell.settings(self.common), self.decoys, advance)
        if cell.method == NOISE:
            return [with_random_signs(clip, cell.eps, self.common.seed) for clip in self.clips]
        return self.clips


def step_cost(cell: Cell) -> float:
    return 1 + cell.eot * VIEW_COST[cell.gradient]


def with_random_signs(clip: Clip, eps: float, seed: int) -> Clip:
    """Noise that spends the whole budget at every sample."""
    return clip.with_audio(torch.where(random_start(clip, seed) < 0, *allowed_range(clip.audio, eps)))
