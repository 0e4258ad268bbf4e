"""Attack PhonePuRe through ART: with stock PGD and APGD, and with our protection."""

import numpy as np
from art.attacks.evasion import AutoProjectedGradientDescent, ProjectedGradientDescent

from robust.adaptive.art_attack import AdaptiveProtection
from robust.adaptive.art_estimator import SpeakerVerifier
from robust.corpus import demo_clips
from robust.defenses.art import PurifierDefense
from robust.defenses.phonepure import PhonePuRe

# ART takes one array, so the clips are padded to one length.
clips = demo_clips()[2:4]
samples = max(len(clip.audio) for clip in clips)
x = np.stack([np.pad(clip.audio.numpy(), (0, samples - len(clip.audio))) for clip in clips])
y = np.arange(len(clips))

defense = PurifierDefense(PhonePuRe.load("compact"))
defense.enrol(x, [clip.text for clip in clips])
verifier = SpeakerVerifier(enrolment=x, preprocessing_defences=[defense], eot=2)

attacks = {
    "PGD": ProjectedGradientDescent(verifier, eps=0.01, eps_step=0.002, max_iter=20, verbose=False),
    "APGD": AutoProjectedGradientDescent(
        verifier, eps=0.01, eps_step=0.004, max_iter=20, nb_random_init=1, loss_type=None, verbose=False
    ),
    "ours": AdaptiveProtection(verifier, eps=0.01, steps=20),
}
similarity = {"clean": verifier.similarity(x, y)}
for name, attack in attacks.items():
    similarity[name] = verifier.similarity(attack.generate(x, y), y)

print(f"Similarity after PhonePuRe (compact weights, GE2E; {verifier.threshold} is accepted)")
for name, scores in similarity.items():
    print(f"{name:>6}", scores.round(3))
