"""From the `purify` command's options to purified clips."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from robust.batching import batches
from robust.corpus import Clip, Entry, scan
from robust.defenses.aligners.sphinx import with_words
from robust.defenses.catalog import Purifiers
from robust.devices import choose_device
from robust.experiments.options import mfa_options
from robust.experiments.outputs import Outputs
from robust.experiments.placement import (
    ALIGNMENT_COST,
    PURIFICATION_COST,
    is_light,
    task_samples,
    workers_for_files,
)
from robust.progress import Advance, progress_bar


class Purifying:
    def __init__(self, options: Namespace) -> None:
        purifiers = Purifiers(options.weights, options.aligner, **mfa_options(options))
        self.device, self.seed = choose_device(options.device), options.seed
        self.purifier = purifiers.load(options.purifier).to(self.device)
        self.weights = purifiers.weights_of(options.purifier)

    def run(self, clips: Sequence[Entry], advance: Advance) -> list[Clip]:
        purified = []
        for clip in self.purifier.purify([with_words(clip.load()) for clip in clips], self.seed):
            purified.append(clip)
            advance(clip.samples)
        return purified


def purify(options: Namespace) -> None:
    clips = scan(options.source)
    outputs = Outputs("purify", options.out, {clip.name: clip.path for clip in clips}, [options.source])
    load, samples = partial(Purifying, options), sum(clip.samples for clip in clips)
    models = load()
    tasks = list(batches(clips, lambda clip: clip.samples, task_samples(models.device, models.purifier)))
    light, cost = (
        is_light(models.device, [models.purifier], []),
        (ALIGNMENT_COST + PURIFICATION_COST) * samples,
    )
    with (
        workers_for_files(models, load, options.workers, light, cost, len(tasks)) as workers,
        progress_bar("Purifying", samples) as advance,
    ):
        for _, purified in workers.each(Purifying.run, tasks, advance):
            for clip in purified:
                outputs.save(clip, purifier=options.purifier, weights=models.weights, seed=options.seed)
    print(f"Purified clips: {len(clips)}, in {options.out}")
