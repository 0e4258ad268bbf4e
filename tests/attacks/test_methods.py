import numpy as np
import pytest
import torch
from art.attacks.evasion.imperceptible_asr.imperceptible_asr import PsychoacousticMasker

from robust.adaptive.settings import Settings
from robust.attacks.hearing import masking_threshold, spectral_power
from robust.attacks.voiceguard import unmasked_decibels
from robust.measures import snr


def test_one_masker_has_arts_threshold():
    tone = 0.1 * torch.sin(2 * torch.pi * torch.arange(16000, dtype=torch.float64) / 16).float()
    theirs = PsychoacousticMasker().calculate_threshold_and_psd_maximum(tone.numpy())[0][:, 10]
    ours = 96 + 10 * (masking_threshold(tone)[12] / spectral_power(tone).max()).log10()
    assert np.abs(ours.numpy() - theirs)[3:].max() < 0.1


@pytest.mark.parametrize("method", ["attackvc", "antifake", "voiceguard"])
def test_published_methods_defeat_the_verifier_and_can_adapt(protector, verifier, clip, method):
    (plain,) = protector.protect([clip], Settings(method, "none", steps=30))
    assert verifier.similarity(plain.audio, clip.audio) < 0.62
    assert snr(clip.audio, plain.audio) > 8
    quick = [
        protector.protect([clip], Settings(method, name, 1, steps=2))[0].audio for name in ("none", "bpda")
    ]
    assert not torch.equal(*quick)


def test_voiceguard_hides_more_of_its_perturbation_than_attackvc(protector, clip):
    heard = {
        method: unmasked_decibels(
            masking_threshold(clip.audio),
            1,
            protector.protect([clip], Settings(method, "none", eps=0.02, steps=30))[0].audio - clip.audio,
        )
        for method in ("attackvc", "voiceguard")
    }
    assert heard["voiceguard"] < 0.9 * heard["attackvc"]
