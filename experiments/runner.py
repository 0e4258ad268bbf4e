"""Running the tasks that a run folder lacks."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robust.audio import RATE, read_audio
from robust.batching import batches
from robust.corpus import Entry, output_paths
from robust.defenses.aligners.mfa import MFA
from robust.defenses.catalog import Spec
from robust.defenses.networks.refiner import ScoreRefiner
from robust.devices import choose_device
from robust.experiments.cases import Cases, Given
from robust.experiments.cells import Cell, Plan
from robust.experiments.cluster import Cluster, connected
from robust.experiments.findings import Findings
from robust.experiments.folders import check_outside, claimed
from robust.experiments.identity import identity
from robust.experiments.lab import Lab
from robust.experiments.publish import publish
from robust.experiments.run_folder import RunFolder
from robust.experiments.tasks import Result, Task
from robust.experiments.workers import Setup, in_processes, limited_threads, usable_cores
from robust.noise import seed_for
from robust.plugins import label_of
from robust.progress import Advance, progress_bar

# Fixed, since rounding depends on which clips share a batch.
GROUP_SECONDS = 10
BULK_SECONDS = 240  # to fill a GPU, or because MFA is slow to start
WORTH_A_PROCESS = 15_000 * RATE  # in `Lab.cost`: about what starting one takes
SHARED_SETTINGS = ("steps", "targeted", "seed", "draws", "per_speaker", "precision", "calibrate", "mos")


class Job(NamedTuple):
    """A task whose audio is still on disk."""

    cell: Cell
    clips: list[Entry]
    purifiers: list[str]
    is_protected: bool
    cost: float


def run(options: Namespace, corpus: list[Entry], clips: list[Entry], plan: Plan, given: Given) -> Findings:
    """Protect `clips` (or take what is `given`) and score them. The rest of `corpus` lends other voices."""
    with connected(options.ray, options.device) if options.ray else nullcontext() as cluster:
        device = cluster.device if cluster else str(choose_device(options.device))
        lab = Lab(options, torch.device("cpu" if cluster else device))
        models, threads = identity(lab, plan), 1 if device == "cpu" and is_light(lab) else None
        with limited_threads(threads):
            cases = Cases(lab, corpus, clips, plan, given)
        settings = {
            **{name: getattr(options, name) for name in SHARED_SETTINGS},
            **{
                name: list(map(label_of, getattr(options, name)))
                for name in ("cloner", "verifier", "encoder")
            },
            "device": torch.device(device).type,
            **cases.hashes(),
        }
        out = options.out or default_folder(settings, models)
        check_outside(
            out, [value for name, value in vars(options).items() if isinstance(value, Path) and name != "out"]
        )
        with claimed(out, settings, models):
            setup = Setup(options, device, threads, Path.cwd(), plan, models)
            Runner(lab, cases, RunFolder(out), setup, cluster).run()
            return publish(out)


def uses_mfa(lab: Lab) -> bool:
    return isinstance(lab.purifiers.phonepure(lab.purifiers.weights).aligner, MFA)


def is_light(lab: Lab) -> bool:
    """Whether each core can have its own copy of the models."""
    network = lab.purifiers.phonepure(lab.purifiers.weights).stage2.network
    named = [*lab.options.cloner, *lab.options.encoder]
    return not isinstance(network, ScoreRefiner) and set(named) <= {"converter", "ge2e", "standin"}


def default_folder(settings: dict[str, Any], models: dict[str, str]) -> Path:
    return Path("runs") / f"{seed_for(settings, models['weights'], models['aligner']):014x}"[:8]


class Runner(NamedTuple):
    lab: Lab
    cases: Cases
    folder: RunFolder
    setup: Setup
    cluster: Cluster | None

    def run(self) -> None:
        jobs = [job for cell, purifiers in self.setup.plan.items() for job in self.jobs(cell, purifiers)]
        left, total = {job.cell for job in jobs}, sum(job.cost for job in jobs)
        sizes = {cell: len(self.cases.clips_of(cell)) for cell in left}
        with progress_bar(f"Cells to run: {len(left)} of {len(self.setup.plan)}", total) as advance:
            for task, result in self.results(jobs, advance):
                self.folder.save(result, sizes[task.cell])

    def jobs(self, cell: Cell, purifiers: Sequence[str]) -> Iterator[Job]:
        done = self.folder.finished(cell.name)
        in_bulk = self.setup.device != "cpu" or uses_mfa(self.lab)
        limit = (BULK_SECONDS if in_bulk else GROUP_SECONDS) * RATE
        for group in batches(self.cases.clips_of(cell), lambda clip: clip.samples, limit):
            if missing := [spec for spec in purifiers if Spec.parse(spec).label not in done[group[0].name]]:
                saved = bool(done[group[0].name]) and all(self.saved(cell, clip).exists() for clip in group)
                cost = self.lab.cost(cell, missing, not saved) * sum(clip.samples for clip in group)
                yield Job(cell, group, missing, saved, cost)

    def saved(self, cell: Cell, clip: Entry) -> Path:
        return output_paths(clip.name, self.folder.audio(cell.name) / "protected")[0]

    def task(self, job: Job) -> Task:
        cases = [self.cases.case(job.cell, clip) for clip in job.clips]
        if job.is_protected and job.cell.is_optimised:
            audio = [read_audio(self.saved(job.cell, clip)) for clip in job.clips]
            cases = [c._replace(protected=c.clean.with_audio(a)) for c, a in zip(cases, audio, strict=True)]
        return Task(job.cell, cases, job.purifiers)

    def results(self, jobs: list[Job], advance: Advance) -> Iterator[tuple[Task, Result]]:
        # The dearest go first, so that no worker is left with one at the end.
        jobs = sorted(jobs, key=lambda job: -job.cost)
        tasks, costs = map(self.task, jobs), {(job.cell, job.clips[0].name): job.cost for job in jobs}
        worth = int(sum(costs.values()) / WORTH_A_PROCESS)
        workers = min(
            len(jobs), self.setup.options.workers or (min(usable_cores(), worth) if self.setup.threads else 1)
        )
        if self.cluster:
            for task, result in self.cluster.results(tasks, self.setup):
                advance(costs[task.cell, task.cases[0].clean.name])
                yield task, result
        elif workers > 1:
            yield from in_processes(tasks, self.setup, workers, advance)
        else:
            with limited_threads(self.setup.threads):
                yield from ((task, self.lab.run(task, advance)) for task in tasks)
