"""Seeded regression tests on how well protection survives. Scoring noise is never seen by the optimiser."""

import pytest
import torch

from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.defenses.catalog import Purifiers
from robust.encoders.campplus import CAMPPlus
from robust.encoders.encoder import GE2E_THRESHOLD
from robust.noise import Noise
from robust.verifier import Verifier


@pytest.fixture(scope="module")
def strength(protector, purifier, verifier, demo):
    clips = [demo[2], demo[4]]

    def measure(**settings):
        """Mean similarity to the clean clips: unpurified, and purified."""
        plain, purified = [], []
        for clean, protected in zip(clips, protector.protect(clips, Settings(**settings)), strict=True):
            draws = purifier.draws(
                protected.audio, purifier.guide(protected), Noise.for_scoring(0, clean.name, range(4))
            )
            scores = verifier.embed([protected.audio, *draws]) @ verifier.embed([clean.audio])[0]
            plain.append(scores[0])
            purified.append(scores[1:].mean())
        return float(torch.stack(plain).mean()), float(torch.stack(purified).mean())

    return measure


def test_purification_undoes_non_adaptive_protection(strength):
    plain, purified = strength(gradient="none", steps=20)
    assert plain < 0.15
    assert purified > 0.72


@pytest.mark.slow
@pytest.mark.parametrize(("gradient", "bound"), [("bpda", 0.55), ("exact", 0.43)])
def test_adaptive_protection_survives(strength, gradient, bound):
    plain, purified = strength(gradient=gradient, eot=4, steps=20)
    assert plain < 0.38
    assert purified < bound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "bound"), [({"eps": 0.005}, GE2E_THRESHOLD), ({"snr": 20, "eot": 1}, 0.5)]
)
def test_protection_survives_at_half_the_budget(strength, budget, bound):
    plain, purified = strength(**budget)
    assert plain < 0.55
    assert purified < bound


@pytest.mark.slow
def test_it_survives_handling_and_a_noisier_purifier(protector, verifier, clip):
    protected = protector.protect([clip], Settings(eot=1, eps=0.01))
    names = ("stage1", "mp3+phonepure", "shift+phonepure", "louder+phonepure", "phonepure@4")
    heard = [next(purifier.purify(protected)).audio for purifier in map(Purifiers().load, names)]
    assert (verifier.embed(heard) @ verifier.embed([clip.audio])[0]).max() < 0.62


@pytest.mark.slow
def test_attacking_the_stand_in_carries_over_to_an_unseen_verifier(purifier, clip, campplus_folder):
    judge, found = Verifier("cpu", CAMPPlus(campplus_folder)), []
    for encoders in (["ge2e"], ["ge2e", "standin"]):
        (protected,) = Protector(purifier, "cpu", encoders=encoders).protect(
            [clip], Settings(gradient="none", snr=20)
        )
        found.append(judge.similarity(protected.audio, clip.audio))
    assert found[1] < found[0] - 0.01


@pytest.mark.slow
def test_more_draws_protect_better(strength):
    """Fails if the draws share their noise or only one of them counts."""
    assert strength(eot=8, steps=8)[1] < strength(eot=1, steps=8)[1] - 0.045


@pytest.mark.slow
@pytest.mark.parametrize("method", ["adaptive", "attackvc"])
def test_targeted_protection_approaches_its_decoy(protector, verifier, clip, method):
    (decoy,) = protector.choose_decoys([clip])
    (protected,) = protector.protect([clip], Settings(method, "none", steps=40, targeted=True))
    assert decoy.speaker != clip.speaker
    assert (
        verifier.similarity(protected.audio, decoy.audio) > verifier.similarity(clip.audio, decoy.audio) + 0.2
    )
    assert verifier.similarity(protected.audio, clip.audio) < verifier.threshold
