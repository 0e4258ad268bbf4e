"""Every check that needs a GPU."""

import pytest
import torch
import torch.nn.functional as F

from robust.__main__ import main
from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.defenses.phonepure import PhonePuRe
from robust.verifier import Verifier

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_embeddings_match_the_cpus(verifier, demo):
    audio = [clip.audio for clip in demo]
    assert F.cosine_similarity(Verifier("cuda").embed(audio), verifier.embed(audio)).min() > 0.999


@pytest.mark.parametrize("gradient", ["bpda", "exact"])
def test_protection_survives(verifier, purifier, clip, gradient):
    (protected,) = Protector(PhonePuRe.load(), "cuda").protect([clip], Settings(gradient=gradient))
    assert (protected.audio - clip.audio).abs().max() <= 0.01
    assert verifier.similarity(next(purifier.purify([protected])).audio, clip.audio) < verifier.threshold


def test_sweep_runs(tmp_path):
    assert main(["adaptive", "--eot", "2", "--steps", "3", "--device", "cuda", "--out", str(tmp_path)]) == 0
