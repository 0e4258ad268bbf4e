"""Say another speaker's words in each clip's voice."""

from argparse import ArgumentParser, Namespace
from functools import lru_cache
from pathlib import Path

from robust.experiments.options import CLONER_HELP, add_files, add_runtime


def add_options(parser: ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument(
        "--content", type=Path, help="clips to take the words from (default: the demo speech)"
    )
    parser.add_argument("--cloner", default="converter", help=f"{CLONER_HELP} (default: converter)")
    add_runtime(parser)


def run(options: Namespace) -> None:
    from robust.catalog import load_cloner
    from robust.corpus import Clip, demo_entries, scan
    from robust.experiments.content import content_of
    from robust.experiments.impostor import cloned
    from robust.experiments.outputs import Outputs
    from robust.progress import progress_bar
    from robust.strangers import Strangers
    from robust.verifier import Verifier

    clips = scan(options.source)
    outputs = Outputs(
        "clone", options.out, {c.name: c.path for c in clips}, [options.source, options.content]
    )
    verifier = Verifier(options.device)
    strangers = Strangers(scan(options.content) if options.content else demo_entries(), verifier)
    voices = verifier.embed(clip.load().audio for clip in clips)
    sources = [
        strangers.content(clip, voice, options.seed) for clip, voice in zip(clips, voices, strict=True)
    ]
    cloner = load_cloner(options.cloner, verifier.device)
    prepared = lru_cache(32)(lambda source: content_of(source.load()))
    with progress_bar("Cloning", len(clips)) as advance:
        for clip, content in zip((clip.load() for clip in clips), map(prepared, sources), strict=True):
            clone = Clip(
                clip.name, cloned(cloner, clip, [clip.audio], content, options.seed)[0], text=content.text
            )
            outputs.save(clone, cloner=cloner.name, content=content.name, seed=options.seed)
            advance(1)
    print(f"Clones: {len(clips)}, in {options.out}")
