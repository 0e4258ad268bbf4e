"""From the `protect` command's options to protected recordings, each measured as saved."""

from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

import torch

from robust.adaptive.protection import Protector
from robust.adaptive.recordings import RecordingProtector
from robust.adaptive.settings import Settings
from robust.audio import RATE
from robust.corpus import Clip, Entry, demo_clips, scan
from robust.defenses.catalog import Purifiers
from robust.errors import InputError
from robust.experiments.audit import Auditor
from robust.experiments.formats import Table, figure, print_table
from robust.experiments.options import BUDGETS, mfa_options
from robust.experiments.outputs import Outputs
from robust.layouts import Transcripts, named_files, speaker_of
from robust.progress import progress_bar
from robust.recordings import Recording, check_size
from robust.strangers import Strangers
from robust.verifier import Verifier


def voice_in(name: str, path: Path) -> Clip:
    """The loudest minute of its first track."""
    audio = Recording(path).tracks()[0].audio
    minute = max(audio.tensor_split(-(-len(audio) // (60 * RATE))), key=lambda part: float(part.norm()))
    return Clip(name, minute, speaker_of(name), path=path)


def choose_decoys(files: dict[str, Path], pool: Path | None, verifier: Verifier) -> dict[str, Clip | Entry]:
    """From the pool, or from the inputs and the demo speech. An input comes without its audio."""
    inputs = [Clip(name, torch.empty(0), speaker_of(name), path=path) for name, path in files.items()]
    voices = verifier.embed(voice_in(name, path).audio for name, path in files.items())
    if pool:
        return dict(zip(files, map(Strangers(scan(pool), verifier).decoy, inputs, voices), strict=True))
    demo = Strangers(demo_clips(), verifier)
    known = Strangers([*inputs, *demo.pool], verifier, torch.cat([voices, demo.embeddings]))
    return dict(zip(files, map(known.decoy, inputs, voices), strict=True))


def protect(options: Namespace) -> None:
    # The default budget leaves room to spare, and one of the user's may not.
    options.eot = options.eot or (4 if any(getattr(options, kind) is not None for kind in BUDGETS) else 1)
    settings = Settings(**{name: getattr(options, name) for name in asdict(Settings())})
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
    decoys = choose_decoys(files, options.decoys, protector.verifier) if settings.needs_decoy else {}
    auditor = Auditor(purifiers, options.purifier, protector.verifier, settings.seed)
    weights, lines = purifiers.weights_of(options.purifier), []
    facts = asdict(replace(settings, steps=settings.step_count, targeted=settings.needs_decoy))
    facts["snr_budget"], facts["masking_budget"] = facts.pop("snr"), facts.pop("masking")
    facts |= {"purifier": options.purifier, "weights": weights, "precision": options.precision}
    with progress_bar("Protecting", sum(samples.values())) as advance:
        for name, path in files.items():
            recording = Recording(path)
            whole = Clip(name, torch.empty(0), speaker_of(name), texts[name], path)
            tracks = recording.tracks()
            aim = decoys[name].load() if decoys else None
            if aim and not aim.samples:
                aim = voice_in(aim.name, files[aim.name])
            words, snr = RecordingProtector(protector, settings).protect(
                recording, tracks, whole, aim, lambda done: advance(done / settings.total_steps)
            )
            audit = auditor.audit(
                [(whole.with_audio(track.audio), recording.heard(track)) for track in tracks]
            )
            saved = replace(whole, audio=recording.channels, text=words)
            outputs.save(
                saved,
                recording.rate,
                **facts,
                decoy=aim.name if aim else None,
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
