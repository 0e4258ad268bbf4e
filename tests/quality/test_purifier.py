"""Is `compact` a worthy opponent? With -s, this prints the figures in its model card."""

import pytest
import torch

from robust.corpus import load_clips
from robust.noise import Noise


@pytest.fixture(scope="module")
def clean(speech):
    return {clip.name.rpartition("/")[2]: clip for clip in load_clips(speech / "test")}


@pytest.fixture(scope="module")
def similarities(purifier, verifier):
    def measure(title, pairs):
        """Mean similarity to the clean clip at each point of the purifier, over two draws."""
        found = []
        for clip, original in pairs:
            phones, noise = purifier.guide(clip), Noise.for_scoring(0, clip.name, [0, 1])
            first = purifier.stage1.draws(clip.audio, phones, noise)
            shuffled = phones[torch.randperm(len(phones), generator=torch.Generator().manual_seed(0))]
            both = purifier.stage2(first, phones.expand(2, -1), noise)
            misled = purifier.stage2(first, shuffled.expand(2, -1), noise)
            redrawn = purifier.stage2(first[:1], phones[None], Noise.for_scoring(0, clip.name, [2]))
            scores = (
                verifier.embed([clip.audio, *first, *both, *misled, *redrawn])
                @ verifier.embed([original.audio])[0]
            )
            variances = [scores[3:5].var(), scores[[3, 7]].var()]
            found.append([scores[0], *scores[1:7].view(3, 2).mean(1), *variances])
        means = torch.tensor(found).mean(0)
        names = ("given", "stage 1", "both", "shuffled phones", "spread", "stage 2's spread")
        figures = dict(zip(names, [*means[:4].tolist(), *means[4:].sqrt().tolist()], strict=True))
        print(f"\n{title}:", ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
        return figures

    return measure


def test_protected_speech_is_restored(similarities, speech, clean):
    clips = load_clips(speech / "test-protected")
    found = similarities("test-protected", zip(clips, clean.values(), strict=True))
    assert found["given"] == pytest.approx(0.52, abs=0.015)
    assert found["both"] >= 0.80
    assert found["both"] >= found["stage 1"] + 0.03
    assert found["both"] > found["shuffled phones"]


def test_clean_speech_is_kept(similarities, clean):
    assert similarities("test", zip(clean.values(), clean.values(), strict=True))["both"] >= 0.935


def test_the_authors_diffvc_inputs_are_restored(similarities, speech, clean):
    pairs = []
    for path in sorted(speech.glob("published/diffvc/*/*/protected.flac")):
        (clip,), original = load_clips(path), clean[path.parent.name]
        pairs.append((original.with_audio(clip.audio), original))
    assert similarities("published/diffvc", pairs)["both"] >= 0.82  # the authors reach .899
