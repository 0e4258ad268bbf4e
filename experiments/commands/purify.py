"""Wash perturbations out of each clip, as an impostor would."""

from argparse import ArgumentParser, Namespace

from robust.experiments.options import add_files, add_purifier, add_runtime, load_purifier


def add_options(parser: ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument(
        "--purifier",
        choices=["phonepure", "stage1"],
        default="phonepure",
        help="both stages (the default), or the first",
    )
    add_purifier(parser)
    add_runtime(parser)


def run(options: Namespace) -> None:
    from robust.corpus import load_clips
    from robust.defenses.aligners.sphinx import with_words
    from robust.devices import choose_device
    from robust.experiments.outputs import Outputs
    from robust.progress import progress_bar

    clips = load_clips(options.source)
    outputs = Outputs("purify", options.out, clips, [options.source])
    both = load_purifier(options).to(choose_device(options.device))
    purifier = both if options.purifier == "phonepure" else both.stage1
    with progress_bar("Purifying", len(clips)) as advance:
        for purified in purifier.purify(list(map(with_words, clips)), options.seed):
            outputs.save(purified, purifier=options.purifier, weights=options.weights, seed=options.seed)
            advance(1)
    print(f"Purified clips: {len(clips)}, in {options.out}")
