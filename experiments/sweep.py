"""Running a sweep's cells: protect, save, then purify, clone and verify what was saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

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
        saved = []
        for clip in self.protect(cell, lambda samples: advance(samples * step_cost(cell))):
            save_clip(clip, audio / "protected")
            path = output_paths(clip, audio / "protected")[0]
            saved.append(replace(clip, audio=read_audio(path), path=path))
        for index, (guidance, problem) in enumerate(self.scorer.impostor.purifier.guides_and_problems(saved)):
            notes = {"decoy": decoys[index] if decoys else None, "alignment_problem": problem}
            scored = self.scorer.rows(self.clips[index], saved[index], guidance, audio)
            rows += [{**labels, **row, **notes} for row in scored]
            advance(len(saved[index].audio) * self.scoring_cost)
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
