"""Say another speaker's words in each clip's voice."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import cache
from pathlib import Path

from robust.experiments.options import add_files, add_runtime


def add_options(parser: ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument(
        "--content", type=Path, help="clips to take the words from (default: the demo speech)"
    )
    parser.add_argument(
        "--cloner", choices=["converter"], default="converter", help="the embedded voice converter"
    )
    add_runtime(parser)


def run(options: Namespace) -> None:
    from robust.cloners.converter import Converter
    from robust.corpus import demo_clips, load_clips
    from robust.experiments.content import Content
    from robust.experiments.outputs import Outputs
    from robust.progress import progress_bar
    from robust.strangers import Strangers
    from robust.verifier import Verifier

    clips = load_clips(options.source)
    outputs = Outputs("clone", options.out, clips, [options.source, options.content])
    verifier = Verifier(options.device)
    strangers = Strangers(load_clips(options.content) if options.content else demo_clips(), verifier)
    contents = [strangers.content(clip, options.seed, or_demo=False) for clip in clips]
    cloner = Converter(verifier.device)
    with progress_bar("Cloning", len(clips)) as advance:
        for clip, (content, phones) in zip(clips, map(cache(Content.of), contents), strict=True):
            clone = replace(
                content, name=clip.name, audio=cloner.clone([clip.audio], content.audio, phones)[0]
            )
            outputs.save(clone, cloner=cloner.name, content=content.name, seed=options.seed)
            advance(1)
    print(f"Clones: {len(clips)}, in {options.out}")
