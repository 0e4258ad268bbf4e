"""From the `protect` command's options to protected recordings, each measured as saved."""

from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

import torch

from robust.adaptive.protection import Protector
from robust.adaptive.recordings import Decoy, RecordingProtector, following_the_level, loudest_minute
from robust.adaptive.settings import Settings
from robust.corpus import Clip, demo_clips, scan
from robust.defenses.catalog import Purifiers
from robust.errors import InputError
from robust.experiments.audit import Auditor
from robust.experiments.formats import Table, figure, print_table
from robust.experiments.options import mfa_options
from robust.experiments.outputs import Outputs
from robust.layouts import Transcripts, named_files, speaker_of
from robust.progress import progress_bar
from robust.recordings import Recording, check_size
from robust.strangers import Strangers
from robust.verifier import Verifier


def decoy_chooser(files: dict[str, Path], pool: Path | None, verifier: Verifier) -> Decoy:
    """From the pool, or from the inputs and the demo speech."""
    if pool:
        strangers = Strangers(scan(pool), verifier)
        return lambda clip: strangers.decoy(clip, verifier.embed([clip.audio])[0]).load()
    demo = demo_clips()

    def voice(name: str) -> Clip:
        return Clip(name, loudest_minute(Recording(files[name]).tracks()[0].audio), speaker_of(name))

    embeddings = verifier.embed(clip.audio for clips in (map(voice, files), demo) for clip in clips)
    known = Strangers(
        [*(Clip(name, torch.empty(0), speaker_of(name)) for name in files), *demo], verifier, embeddings
    )

    def choose(clip: Clip) -> Clip:
        found = known.decoy(clip, verifier.embed([clip.audio])[0])
        return found if found.samples else voice(found.name)

    return choose


def protect(options: Namespace) -> None:
    settings = following_the_level(Settings(**{name: getattr(options, name) for name in asdict(Settings())}))
    if options.decoys and not settings.needs_decoy:
        raise InputError(f"--decoys {options.decoys}: this protection aims at no decoy; add --targeted")
    files, transcripts = named_files(options.source), Transcripts()
    for path in files.values():
        check_size(path)
    texts = {name: transcripts.of(path) for name, path in files.items()}
    samples = {
        name: sum(len(track.audio) for track in Recording(path).tracks()) for name, path in files.items()
    }
    outputs = Outputs("protect", options.out, files, [options.source, options.decoys])
    purifiers = Purifiers(options.weights, options.aligner, **mfa_options(options))
    protector = Protector(
        purifiers.load(options.purifier), options.device, options.precision, options.encoder
    )
    decoy = decoy_chooser(files, options.decoys, protector.verifier) if settings.needs_decoy else None
    auditor = Auditor(purifiers, options.purifier, protector.verifier, settings.seed)
    weights, lines = purifiers.weights_of(options.purifier), []
    facts = asdict(replace(settings, steps=settings.step_count, targeted=settings.needs_decoy))
    facts["snr_budget"], facts["masking_budget"] = facts.pop("snr"), facts.pop("masking")
    facts |= {"purifier": options.purifier, "weights": weights, "precision": options.precision}
    with progress_bar("Protecting", sum(samples.values())) as advance:
        for name, path in files.items():
            recording, whole = (
                Recording(path),
                Clip(name, torch.empty(0), speaker_of(name), texts[name], path),
            )
            tracks = recording.tracks()
            words, snr, decoys = RecordingProtector(protector, settings, decoy).protect(
                recording, tracks, whole, lambda done: advance(done / settings.total_steps)
            )
            audit = auditor.audit(
                [(whole.with_audio(track.audio), recording.heard(track)) for track in tracks]
            )
            saved = replace(whole, audio=recording.channels, text=words)
            outputs.save(
                saved,
                recording.rate,
                **facts,
                decoy=" ".join(decoys) or None,
                snr=snr,
                measured=audit._asdict(),
            )
            accepted = f"{audit.accepted}/{audit.clones}"
            lines.append([name, figure(snr, 1), accepted, figure(audit.similarity), audit.purifier])
    header = ["File", "SNR (dB)", "Clones accepted", "Their similarity", "Impostor's best purifier"]
    notes = [
        f"Clones of 5 s excerpts. Purifier weights: {weights}. Cloner: converter. Verifier: ge2e, at 0.697.",
        "Other verifiers and cloners may still know the voice.",
    ]
    print_table(Table(f"Protected files: {len(files)}, in {options.out}", header, lines, notes))
