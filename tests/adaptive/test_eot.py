from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from robust.adaptive.bpda import BPDA
from robust.adaptive.settings import Settings
from robust.attacks.methods import METHODS
from robust.experiments.baseline import published_gradient
from robust.experiments.sweep import with_random_signs
from robust.noise import Noise


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def test_bpda_is_the_purifier_forward_and_the_identity_backward(purifier, clip):
    audio, guidance = clip.audio.clone().requires_grad_(), purifier.guide(clip)
    purified = BPDA(purifier).draws(audio, guidance, Noise([5]))
    assert torch.equal(purified, purifier.draws(clip.audio, guidance, Noise([5])))
    assert torch.equal(torch.autograd.grad(purified, audio, clip.audio[None])[0], clip.audio)


@pytest.mark.parametrize("batch_seconds", [1, 7, 100])
def test_gradient_is_the_mean_of_each_draws_loss_gradient(float32_protector, demo, batch_seconds):
    protector, method, clips = float32_protector, METHODS["adaptive"], demo[1:3]
    subjects = [protector.subject(clip, protector.purifier.guide(clip)) for clip in clips]
    audio = [with_random_signs(clip, 0.005, 0).audio for clip in clips]
    objective = replace(protector.objective(Settings(eot=3, seed=7)), batch_samples=16000 * batch_seconds)
    for subject, row, found in zip(
        subjects, audio, objective.gradients(subjects, audio, step=2), strict=True
    ):
        leaf = row.clone().requires_grad_()
        noises = [Noise.for_optimising(7, subject.name, 2, [draw]) for draw in range(3)]
        views = [protector.purifier.draws(leaf, subject.guidance, noise)[0] for noise in noises]
        *purified, plain = (
            method.loss(protector.encoder([view]), subject.owner, None) for view in [*views, leaf]
        )
        (sum(purified) / 3 + method.unpurified_weight * plain).backward()
        assert relative_error(found, leaf.grad) < 0.01


def test_batched_bpda_step_equals_the_published_loop(float32_protector, clip, demo):
    protector = float32_protector
    subject = protector.subject(clip, protector.purifier.guide(clip), demo[-1])
    (ours,) = protector.objective(Settings("attackvc", "bpda", 4)).gradients([subject], [clip.audio], 1)
    theirs = published_gradient(protector.purifier, protector.encoder, subject, clip.audio, 4, 0, 1)
    assert relative_error(ours, theirs) < 0.01


@pytest.mark.parametrize("gradient", ["bpda", "exact"])
def test_fast_precision_points_the_same_way(protector, float32_protector, clip, gradient):
    audio = with_random_signs(clip, 0.01, 0).audio
    fast, precise = (
        each.objective(Settings(gradient=gradient, eot=15)).gradients(
            [each.subject(clip, each.purifier.guide(clip))], [audio], 0
        )[0]
        for each in (protector, float32_protector)
    )
    assert F.cosine_similarity(fast, precise, 0) > 0.99
