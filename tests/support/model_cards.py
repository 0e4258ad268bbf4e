"""The figures of the model cards and of the manual's pages on verifiers and inputs.

    python tests/support/model_cards.py SPEECH [CARD ...]

SPEECH holds the folders `dev` and `test`, and for some cards `test-protected` and `published`. The card
`scales=NAME=PATH` measures an encoder of your own. The quality tests bound the same figures on `dev`.
"""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import jiwer
import torch
import torch.nn.functional as F
from encoder_checks import different_speakers, scale_on
from judges import campplus, campplus_weights, recognised_words

from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.catalog import OWN_ENCODERS, load_encoder
from robust.cloners.converter import Converter
from robust.corpus import load_clips
from robust.defenses.aligners.sphinx import WRONG_TRANSCRIPT, transcript_problem
from robust.defenses.catalog import load_purifier
from robust.defenses.phonepure import PhonePuRe
from robust.experiments.sweep.impostor import content_of
from robust.experiments.sweep.inputs import shortest
from robust.noise import Noise, generator_for
from robust.strangers import Strangers
from robust.verifier import Verifier, equal_error

CPU = torch.device("cpu")
INSTALLED = ("ge2e", *(kind.name for kind in OWN_ENCODERS))


def restoration(purifier, verifier, clips, originals):
    """The mean similarity to the clean clip at each point of the purifier, over two draws."""
    rows = []
    for clip, original in zip(clips, originals, strict=True):
        phones, noise = purifier.guide(clip), Noise.for_scoring(0, clip.name, [0, 1])
        first = purifier.stage1.draws(clip.audio, phones, noise)
        given = clip.audio.expand(2, -1)
        shuffled = phones[torch.randperm(len(phones), generator=torch.Generator().manual_seed(0))]
        both = purifier.stage2(first, phones.expand(2, -1), noise, given)
        misled = purifier.stage2(first, shuffled.expand(2, -1), noise, given)
        redrawn = purifier.stage2(first[:1], phones[None], Noise.for_scoring(0, clip.name, [2]), given[:1])
        scores = (
            verifier.embed([clip.audio, *first, *both, *misled, *redrawn])
            @ verifier.embed([original.audio])[0]
        )
        rows.append([scores[0], *scores[1:7].view(3, 2).mean(1), scores[3:5].var(), scores[[3, 7]].var()])
    means = torch.tensor(rows).mean(0)
    names = ("given", "stage 1", "both", "shuffled phones", "spread", "stage 2's spread")
    return dict(zip(names, [*means[:4].tolist(), *means[4:].sqrt().tolist()], strict=True))


def strangers_words(verifier, clips):
    strangers = Strangers(verifier, clips)
    return [
        strangers.content(clip, voice, 0) for clip, voice in zip(clips, strangers.embeddings, strict=True)
    ]


@cache
def phones_of(content):
    return content_of(content).phones


def clones_of(cloner, references, contents):
    return [
        cloner.convert([reference.audio], content.audio, phones_of(content))[0]
        for reference, content in zip(references, contents, strict=True)
    ]


def verdict(verifier, recordings, speakers):
    scores = (verifier.embed(recordings) * verifier.embed(clip.audio for clip in speakers)).sum(1)
    return {
        "similarity": float(scores.mean()),
        "accepted": float((scores >= verifier.threshold).float().mean()),
    }


def campplus_similarity(clones, speakers):
    pairs = zip(clones, speakers, strict=True)
    return float(torch.stack([campplus(clone) @ campplus(clip.audio) for clone, clip in pairs]).mean())


def word_error(clones, contents):
    return jiwer.wer([clip.text for clip in contents], [recognised_words(clone) for clone in clones])


def under_noise(clip, snr):
    noise = F.normalize(torch.randn(clip.samples, generator=generator_for("card", clip.name)), dim=0)
    return clip.audio + noise * clip.audio.norm() * 10 ** (-snr / 20)


def show(title, figures):
    print(f"{title}:", ", ".join(f"{name} {value:.3f}" for name, value in figures.items()), flush=True)


def published(speech, pattern, clean):
    """The authors' files, and the position of each one's clean clip."""
    paths, names = sorted(speech.glob(f"published/{pattern}")), [Path(clip.name).name for clip in clean]
    return [load_clips(path)[0] for path in paths], [names.index(path.parent.name) for path in paths]


def purifier_card(speech):
    models, clean = (PhonePuRe.load(), Verifier(CPU)), load_clips(speech / "test")
    show("test", restoration(*models, clean, clean))
    show("test-protected", restoration(*models, load_clips(speech / "test-protected"), clean))
    clips, owners = published(speech, "diffvc/*/*/protected.flac", clean)
    protected = [clean[owner].with_audio(clip.audio) for clip, owner in zip(clips, owners, strict=True)]
    show("published/diffvc", restoration(*models, protected, [clean[owner] for owner in owners]))
    for name in ("audiopure", "phonepure"):
        clips, owners = published(speech, f"diffvc/*/*/{name}.flac", clean)
        show(f"The authors' {name}", verdict(models[1], [c.audio for c in clips], [clean[o] for o in owners]))


def purified_similarity(name, verifier, clips, originals, draws=1):
    purifier = load_purifier(name)
    purified = [clip.audio for seed in range(draws) for clip in purifier.purify(clips, seed)]
    return verdict(verifier, purified, draws * originals)["similarity"]


def informed_card(speech):
    clean, ge2e = load_clips(speech / "test"), Verifier(CPU)
    campplus = Verifier(CPU, load_encoder(f"campplus={campplus_weights()}", CPU))
    clips, owners = published(speech, "diffvc/*/*/protected.flac", clean)
    originals = [clean[owner] for owner in owners]
    protected = [original.with_audio(clip.audio) for clip, original in zip(clips, originals, strict=True)]
    for name in ("phonepure", "informed", "phonepure+informed"):
        show(name, {v.name: purified_similarity(name, v, protected, originals) for v in (ge2e, campplus)})


def cloner_card(speech):
    cloner, verifier, clean = Converter(CPU), Verifier(CPU), load_clips(speech / "test")
    contents = strangers_words(verifier, clean)
    clones = clones_of(cloner, clean, contents)
    for title, clips in (("Against the reference", clean), ("Against the content", contents)):
        show(title, {**verdict(verifier, clones, clips), "CAM++": campplus_similarity(clones, clips)})
    show("Words", {"error": word_error(clones, contents)})
    clones = clones_of(cloner, load_clips(speech / "test-protected"), contents)
    show("Protected references", verdict(verifier, clones, clean))
    purified, owners = published(speech, "*/*/*/phonepure.flac", clean)
    clones = clones_of(cloner, purified, [contents[owner] for owner in owners])
    show("The authors' PhonePuRe outputs", verdict(verifier, clones, [clean[owner] for owner in owners]))


def openvoice_spec(speech):
    """The float16 export beside the speech, or else its makers' download."""
    folder = speech.parent / "judges"
    return f"openvoice={folder}" if folder.is_dir() else "openvoice"


def scales_card(speech, *specs):
    for spec in specs or (*INSTALLED, f"campplus={campplus_weights()}", openvoice_spec(speech)):
        encoder = load_encoder(spec, CPU)
        figures = dict(
            zip(("threshold", "stranger", "equal error"), scale_on(speech / "dev", encoder), strict=True)
        )
        figures |= {"demo's stranger": encoder.demo_stranger, "GE2E's 0.6": encoder.level(0.6)}
        figures["million parameters"] = sum(weights.numel() for weights in encoder.parameters()) / 1e6
        show(f"{encoder.name}, dev", figures)


def encoders_card(speech):
    clean = load_clips(speech / "test")
    clones = clones_of(Converter(CPU), clean, strangers_words(Verifier(CPU), clean))
    conditions = {
        "white noise at 15 dB": [under_noise(clip, 15) for clip in clean],
        "clean clones": clones,
        "test-protected": [clip.audio for clip in load_clips(speech / "test-protected")],
    }
    for name in INSTALLED:
        verifier = Verifier(CPU, load_encoder(name, CPU))
        voices = verifier.embed(clip.audio for clip in clean)
        show(f"{name}, test", {"equal error": equal_error(voices, [clip.speaker for clip in clean])[1]})
        for title, recordings in conditions.items():
            scores = verifier.embed(recordings) @ voices.T
            accepted = (scores >= verifier.threshold).float()
            figures = {"similarity": scores.diag().mean(), "accepted": accepted.diag().mean()}
            show(f"{name}, {title}", {**figures, "as others": accepted[different_speakers(clean)].mean()})


def transfer_card(speech):
    """How far a protection against our encoders carries over to those that it never saw."""
    clean, zoo = shortest(load_clips(speech / "dev"), 1), ["standin", "cepstral", "linear"]
    unseen = [Verifier(CPU, load_encoder(spec, CPU)) for spec in ("holdout", openvoice_spec(speech))]
    for encoders in (["ge2e"], ["ge2e", zoo[0]], ["ge2e", *zoo]):
        protector = Protector(PhonePuRe.load(), CPU, encoders=encoders)
        protected = [
            clip.audio for clip in protector.protect(clean, Settings(gradient="none", snr=20, steps=30))
        ]
        figures = {v.name: verdict(v, protected, clean)["similarity"] for v in (protector.verifier, *unseen)}
        show(" ".join(encoders), {**figures, "CAM++": campplus_similarity(protected, clean)})


def transcripts_card(speech):
    clean = sorted(shortest(load_clips(speech / "test"), 2), key=lambda clip: clip.samples)
    protected = {clip.name: clip.audio for clip in load_clips(speech / "test-protected")}
    neighbours = [*clean[1:], clean[-2]]
    conditions = {
        "their own words": clean,
        "protected, with their own words": [clip.with_audio(protected[clip.name]) for clip in clean],
        "another sentence": [replace(a, text=b.text) for a, b in zip(clean, neighbours, strict=True)],
    }
    for title, clips in conditions.items():
        problems = list(map(transcript_problem, clips))
        print(
            f"{title}: {sum(map(bool, problems))} of {len(clips)} reported,",
            problems.count(WRONG_TRANSCRIPT),
            "as wrong",
        )


if __name__ == "__main__":
    cards = {
        "purifier": purifier_card,
        "informed": informed_card,
        "cloner": cloner_card,
        "scales": scales_card,
        "encoders": encoders_card,
        "transfer": transfer_card,
        "transcripts": transcripts_card,
    }
    for card in sys.argv[2:] or cards:
        name, *arguments = card.split("=", 1)
        cards[name](Path(sys.argv[1]), *arguments)
