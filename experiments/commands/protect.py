"""Hide a perturbation in each clip that is meant to survive PhonePuRe."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

from robust.experiments import options as shared


def add_options(parser: ArgumentParser) -> None:
    shared.add_files(parser)
    parser.add_argument("--gradient", default="exact", help=f"{shared.GRADIENT_HELP} (default: exact)")
    parser.add_argument("--eot", type=shared.count, default=4, help="draws in each step (default: 4)")
    parser.add_argument("--eps", type=float, default=0.01, help=f"{shared.EPS_HELP} (default: 0.01)")
    shared.add_method(parser)
    shared.add_purifier(parser)
    shared.add_runtime(parser)


def run(options: Namespace) -> None:
    from robust.adaptive.protection import Protector
    from robust.adaptive.settings import Settings
    from robust.corpus import load_clips
    from robust.defenses.aligners.sphinx import with_words
    from robust.experiments.outputs import Outputs
    from robust.measures import snr
    from robust.progress import progress_bar

    settings = Settings(**{name: getattr(options, name) for name in asdict(Settings())})
    shared.check_decoys_are_used(options.decoys, settings.needs_decoy)
    clips = load_clips(options.source)
    outputs = Outputs("protect", options.out, clips, [options.source, options.decoys])
    protector = Protector(shared.load_purifier(options), options.device, options.precision)
    pool = load_clips(options.decoys) if options.decoys else None
    decoys = protector.choose_decoys(clips, pool) if settings.needs_decoy else None
    facts = asdict(replace(settings, steps=settings.step_count, targeted=settings.needs_decoy))
    facts |= {"weights": options.weights, "precision": options.precision}
    with progress_bar("Protecting", settings.step_count * sum(len(clip.audio) for clip in clips)) as advance:
        protected = protector.each_protected(list(map(with_words, clips)), settings, decoys, advance)
        for index, clip in enumerate(protected):
            decoy = decoys[index].name if decoys else None
            outputs.save(clip, **facts, decoy=decoy, snr=snr(clips[index].audio, clip.audio))
    print(f"Protected clips: {len(clips)}, in {options.out}")
