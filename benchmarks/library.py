"""One optimisation step and one purification of a folder's clips, as a user's program would do them."""

import sys

import numpy as np

from robust.corpus import Clip, load_clips
from robust.defenses.phonepure import PhonePuRe


def in_python(clips: list[Clip], purifier: PhonePuRe) -> None:
    from robust.adaptive.protection import Protector
    from robust.adaptive.settings import Settings

    protector = Protector(purifier)
    protected = protector.protect(clips, Settings(eot=1, steps=1))
    protector.verifier.embed(clip.audio for clip in purifier.purify(protected))


def through_art(clips: list[Clip], purifier: PhonePuRe, attack: str) -> None:
    from art.attacks.evasion import ProjectedGradientDescent

    from robust.adaptive.art_attack import AdaptiveProtection
    from robust.adaptive.art_estimator import SpeakerVerifier
    from robust.defenses.art import PurifierDefense

    x, y = np.stack([clip.audio.numpy() for clip in clips]), np.arange(len(clips))
    defense = PurifierDefense(purifier)
    defense.enrol(x, [clip.text for clip in clips])
    verifier = SpeakerVerifier(x, [defense])
    if attack == "pgd":
        chosen = ProjectedGradientDescent(verifier, eps=0.01, eps_step=0.01, max_iter=1, verbose=False)
    else:
        chosen = AdaptiveProtection(verifier, steps=1)
    verifier.similarity(chosen.generate(x, y), y)


if __name__ == "__main__":
    interface, folder = sys.argv[1:]
    if interface == "python":
        in_python(load_clips(folder), PhonePuRe.load())
    else:
        through_art(load_clips(folder), PhonePuRe.load(), interface)
