"""From the `train` command's options to a recipe, checking every input on the way."""

from argparse import Namespace

from torch import Tensor

from robust.cloners.training import long_clips, train_converter
from robust.corpus import Clip, load_clips
from robust.defenses.aligners.choice import choose_aligner
from robust.defenses.phones import LABELS, phones_at
from robust.defenses.training import compact, paper
from robust.defenses.training.alignments import aligned_corpus
from robust.defenses.training.pairs import load_noises
from robust.devices import choose_device
from robust.errors import InputError
from robust.experiments.folders import check_outside, claimed, clip_hashes
from robust.experiments.options import mfa_options


def train(options: Namespace) -> None:
    device, model, out, seed = choose_device(options.device), options.model, options.out, options.seed
    if (model == "paper") != bool(options.noise):
        raise InputError(
            "--noise: --model paper needs a folder of background recordings, and no other model uses one"
        )
    check_outside(out, [options.data, options.noise])
    aligner = choose_aligner(
        options.aligner or ("mfa" if model == "paper" else "pocketsphinx"), **mfa_options(options)
    )
    clips = load_clips(options.data)
    noises = load_noises(options.noise) if options.noise else []
    if model == "cloner":
        clips = long_clips(clips, options.data)
    if model == "paper" and len(clips) < 2:
        raise InputError(f"{options.data}: --model paper needs two clips or more, to hold one out")
    if not any(clip.text for clip in clips):
        raise InputError(f"{options.data}: no clip has a transcript, so there are no phones to learn from")
    settings = {
        **{name: getattr(options, name) for name in ("model", "steps", "stage1_steps", "seed")},
        "aligner": aligner.identity(),
        "inputs": clip_hashes(clips),
        "noise": clip_hashes([Clip(str(index), noise) for index, noise in enumerate(noises)]),
    }
    with claimed(out, settings):
        alignments = aligned_corpus(clips, aligner, out / "checkpoints" / "alignments.json")

        def labels(clip: Clip, seconds: Tensor) -> Tensor:
            return phones_at(alignments[clip.name], seconds)

        if model == "compact":
            compact.train_stage1(clips, out, options.stage1_steps, seed, device)
            compact.train_stage2(clips, alignments, out, options.steps, seed, device)
        elif model == "paper":
            paper.train_stage1(clips, out, options.stage1_steps, seed, device)
            paper.train_stage2(clips, alignments, noises, out, options.steps, seed, device)
        else:
            train_converter(clips, labels, len(LABELS), out, options.steps, seed, device)
