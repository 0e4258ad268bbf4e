import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robust.attacks.descent import descend, random_start
from robust.attacks.rules import SignedMomentum, TanhAdam
from robust.audio import read_audio, write_audio
from robust.corpus import Clip
from robust.errors import GradientError

CPU = torch.device("cpu")


@given(
    eps=st.floats(1e-6, 1),
    gain=st.floats(0.01, 3),
    lengths=st.lists(st.integers(16000, 17000), min_size=1, max_size=3),
    rule=st.sampled_from([SignedMomentum, TanhAdam]),
)
def test_saved_audio_keeps_its_budget_range_and_length(tmp_path, eps, gain, lengths, rule):
    noise = torch.Generator().manual_seed(0)
    clips = [Clip(str(n), (gain * torch.randn(n, generator=noise)).clamp(-1, 1)) for n in lengths]
    pushed = descend(clips, lambda audio, step: [-row.sign() for row in audio], rule, eps, 12, 0, CPU)
    for clip, audio in zip(clips, pushed, strict=True):
        write_audio(tmp_path / "saved.wav", audio)
        saved = read_audio(tmp_path / "saved.wav")
        assert audio.abs().max() <= 1
        assert saved.shape == clip.audio.shape
        assert 0.8 * eps < (saved.double() - clip.audio.double()).abs().max() <= eps


@pytest.mark.parametrize(
    ("value", "fault"), [(0, "zero"), (torch.nan, "not finite"), (torch.inf, "not finite")]
)
def test_a_useless_gradient_stops_the_run(value, fault):
    clips = [Clip("fine", torch.zeros(9)), Clip("broken", torch.zeros(9))]
    with pytest.raises(GradientError, match=f"broken: the loss gradient is {fault}"):
        descend(
            clips, lambda audio, step: [torch.ones(9), torch.ones(9) * value], SignedMomentum, 0.01, 2, 0, CPU
        )


def test_attackvc_rule_is_adam_through_tanh():
    clip, goal = Clip("a", torch.zeros(50)), torch.linspace(-0.01, 0.01, 50)
    w = random_start(clip, 0).requires_grad_()
    adam = torch.optim.Adam([w], lr=0.1)
    for _ in range(20):
        adam.zero_grad()
        (0.01 * w.tanh() - goal).square().sum().backward()
        adam.step()
    (ours,) = descend([clip], lambda audio, step: [2 * (audio[0] - goal)], TanhAdam, 0.01, 20, 0, CPU)
    assert torch.allclose(ours, 0.01 * w.tanh(), atol=1e-6)
