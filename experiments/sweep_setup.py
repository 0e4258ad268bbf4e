"""From the `adaptive` command's options to a sweep, checking every input on the way."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.cloners import converter
from robust.corpus import DEMO, Clip, demo_clips, load_clips
from robust.defenses.aligners.sphinx import with_words
from robust.defenses.weight_sources import weight_files
from robust.encoders import ge2e
from robust.experiments.content import Content
from robust.experiments.folders import clip_hashes
from robust.experiments.impostor import Impostor
from robust.experiments.options import load_purifier
from robust.experiments.scoring import Scorer
from robust.experiments.sweep import Sweep
from robust.files import sha256
from robust.noise import seed_for
from robust.strangers import Strangers


def prepare(options: Namespace, common: Settings) -> tuple[Sweep, dict[str, Any]]:
    """The sweep, and all that its cells must have in common to share a run folder."""
    purifier = load_purifier(options)
    protector = Protector(purifier, options.device, options.precision)
    corpus = load_clips(options.data or DEMO)
    decoy_pool = load_clips(options.decoys) if options.decoys else []
    clips = shortest(corpus, options.per_speaker) if options.per_speaker else corpus
    strangers = Strangers(corpus, protector.verifier)
    contents = {clip.name: strangers.content(clip, common.seed, or_demo=True) for clip in clips}
    decoys = (
        protector.choose_decoys(clips, decoy_pool or [*corpus, *demo_clips()]) if common.needs_decoy else None
    )
    # Words are recognised once, from clean audio: an impostor can listen, so a bad transcript would flatter.
    clips, prepared = list(map(with_words, clips)), cache(Content.of)
    impostor = Impostor(purifier, converter.Converter(protector.device), options.draws, common.seed)
    scorer = Scorer(impostor, strangers, {name: prepared(content) for name, content in contents.items()})
    identity = {
        **{
            name: getattr(options, name)
            for name in ("steps", "targeted", "seed", "draws", "per_speaker", "precision")
        },
        "aligner": purifier.aligner.identity(),
        "device": protector.device.type,
        "weights": {
            file.name: sha256(file)
            for file in (*weight_files(options.weights), converter.WEIGHTS, ge2e.weights_file())
        },
        "inputs": clip_hashes(corpus),
        "decoys": clip_hashes(decoy_pool),
    }
    sweep = Sweep(clips, decoys, common, options.weights, protector, scorer)
    return sweep, identity


def shortest(corpus: Sequence[Clip], per_speaker: int) -> list[Clip]:
    seen: Counter[str] = Counter()
    chosen = []
    for clip in sorted(corpus, key=lambda clip: len(clip.audio)):
        seen[clip.speaker] += 1
        if seen[clip.speaker] <= per_speaker:
            chosen.append(clip)
    return chosen


def default_folder(identity: dict[str, Any]) -> Path:
    return Path("runs") / f"{seed_for(identity):014x}"[:8]
