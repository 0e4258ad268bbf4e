"""Wash perturbations out of each clip, as an impostor would."""

from argparse import ArgumentParser, Namespace

from robust.experiments.options import PURIFIER_HELP, add_files, add_runtime, add_weights, mfa_options

AT_ONCE = 16000 * 600  # samples: MFA is slow to start


def add_options(parser: ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("--purifier", default="phonepure", help=f"{PURIFIER_HELP} (default: phonepure)")
    add_weights(parser)
    add_runtime(parser)


def run(options: Namespace) -> None:
    from robust.batching import batches
    from robust.corpus import scan
    from robust.defenses.aligners.sphinx import with_words
    from robust.defenses.catalog import Purifiers
    from robust.devices import choose_device
    from robust.experiments.outputs import Outputs
    from robust.progress import progress_bar

    clips = scan(options.source)
    outputs = Outputs("purify", options.out, {clip.name: clip.path for clip in clips}, [options.source])
    purifiers = Purifiers(options.weights, options.aligner, **mfa_options(options))
    purifier = purifiers.load(options.purifier).to(choose_device(options.device))
    facts = {
        "purifier": options.purifier,
        "weights": purifiers.weights_of(options.purifier),
        "seed": options.seed,
    }
    with progress_bar("Purifying", len(clips)) as advance:
        for group in batches(clips, lambda clip: clip.samples, AT_ONCE):
            for purified in purifier.purify([with_words(clip.load()) for clip in group], options.seed):
                outputs.save(purified, **facts)
                advance(1)
    print(f"Purified clips: {len(clips)}, in {options.out}")
