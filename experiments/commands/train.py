"""Train PhonePuRe's compact networks, or the embedded cloner. The same command resumes after a kill."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from robust.experiments.options import add_runtime, count


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, required=True, help="clean speech, at least some with transcripts"
    )
    parser.add_argument("--out", type=Path, required=True, help="a folder for the weights and checkpoints")
    parser.add_argument(
        "--model", choices=["purifier", "cloner"], default="purifier", help="(default: purifier)"
    )
    parser.add_argument("--steps", type=count, default=6500, help="of stage 2 or the cloner (default: 6500)")
    parser.add_argument("--stage1-steps", type=count, default=3000, help="of stage 1 (default: 3000)")
    add_runtime(parser)


def run(options: Namespace) -> None:
    from robust.cloners.training import long_clips, train_converter
    from robust.corpus import load_clips
    from robust.defenses.phones import LABELS, phones_at
    from robust.defenses.training.alignments import aligned_corpus
    from robust.defenses.training.recipe import train_stage1, train_stage2
    from robust.devices import choose_device
    from robust.errors import InputError
    from robust.experiments.folders import check_outside, claimed, clip_hashes

    device, out, seed = choose_device(options.device), options.out, options.seed
    check_outside(out, [options.data])
    clips = load_clips(options.data)
    if options.model == "cloner":
        clips = long_clips(clips, options.data)
    if not any(clip.text for clip in clips):
        raise InputError(f"{options.data}: no clip has a transcript, so there are no phones to learn from")
    settings = {name: getattr(options, name) for name in ("model", "steps", "stage1_steps", "seed")}
    with claimed(out, {**settings, "inputs": clip_hashes(clips)}):
        alignments = aligned_corpus(clips, out / "checkpoints" / "alignments.json")
        if options.model == "purifier":
            train_stage1(clips, out, options.stage1_steps, seed, device)
            train_stage2(clips, alignments, out, options.steps, seed, device)
        else:
            train_converter(
                clips,
                lambda clip, at: phones_at(alignments[clip.name], at),
                len(LABELS),
                out,
                options.steps,
                seed,
                device,
            )
    print(f"The weights are in {out}")
