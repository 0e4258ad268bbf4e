"""The GPU path's logic, run on the CPU."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from simulated_device import DEVICE, simulated_device

from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.corpus import Clip
from robust.defenses.acceleration import CompiledForward, compile_networks
from robust.defenses.phonepure import PhonePuRe
from robust.defenses.phonepure import memory as sampling
from robust.defenses.phonepure import stages as stage1
from robust.defenses.phonepure.weights import PAPER_STAGE1, PAPER_STAGE2, build_stage1, build_stage2
from robust.defenses.transforms import Transform
from robust.devices import shrinking
from robust.noise import Noise


@pytest.fixture
def narrow(purifier):
    torch.manual_seed(0)
    first = build_stage1({**PAPER_STAGE1, "network": {"width": 8, "blocks": 2}})
    torch.nn.init.normal_(first.network.output.weight)
    second = build_stage2(
        {**PAPER_STAGE2, "sampler": {"steps": 2, "end_time": 0.5}, "network": {"labels": [], "width": 8}}
    )
    return PhonePuRe(first, second, purifier.aligner).requires_grad_(False)


def purified_and_gradient(purifier, clip):
    audio = clip.audio[:20000].clone().requires_grad_()
    purified = purifier.draws(audio, torch.zeros(157, dtype=torch.long), Noise([1, 2]))
    return purified.detach(), torch.autograd.grad(purified.square().sum(), audio)[0]


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < 1e-3 * b.norm()


@pytest.mark.slow
def test_a_paper_size_step_never_waits_for_the_device(narrow, clip):
    clip, settings = Clip("short", clip.audio[:16000], text=""), Settings(eot=1)
    with simulated_device() as waits:
        protector = Protector(narrow, DEVICE, "float32")
        contexts = [protector.context(clip, settings, narrow.guide(clip))]
        objective, audio = protector.objective(settings), [0.9 * clip.audio.to(DEVICE)]
        objective.measure(contexts, audio, 0)
        waits.clear()
        (gradient,) = objective.measure(contexts, audio, 1).gradients
        assert not waits
        assert gradient.abs().sum() > 0


def test_clips_of_one_length_share_a_purifier_call_and_keep_their_own_gradients(purifier, demo):
    protector, settings, calls = Protector(purifier, "cpu", "float32"), Settings("disguise", eot=2), []
    clips = [
        Clip(clip.name, clip.audio[:size], text="")
        for clip, size in zip(demo, (24000, 20000, 24000), strict=False)
    ]
    contexts = [protector.context(clip, settings, purifier.guide(clip)) for clip in clips]
    objective = replace(protector.objective(settings), batch_samples=10**6)  # room for all, as on a GPU
    audio = [0.9 * clip.audio for clip in clips]
    with purifier.stage1.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape)):
        together = objective.measure(contexts, audio, 0).gradients
    assert calls == [(4, 24000), (2, 20000)]
    for gradient, context, row in zip(together, contexts, audio, strict=True):
        assert (
            torch.cosine_similarity(gradient, objective.measure([context], [row], 0).gradients[0], 0) > 0.999
        )


def test_scarce_memory_rebuilds_steps_and_splits_chunks_without_changing_the_gradient(
    narrow, clip, monkeypatch
):
    calls = []
    for network in (narrow.stage1.network, narrow.stage2.network.score):
        network.register_forward_pre_hook(lambda module, inputs: calls.append(module))
    plenty = purified_and_gradient(narrow, clip)
    assert len(calls) == 3 + 4
    monkeypatch.setattr(sampling, "free_memory", lambda device: 0)
    monkeypatch.setattr(stage1, "working_memory", lambda device: 0)
    calls.clear()
    assert_same(purified_and_gradient(narrow, clip), plenty)
    assert len(calls) == 2 * (3 * 4 + 4)


@pytest.mark.parametrize(("room", "rows"), [(8, 4), (4, 2), (0, 1)])
def test_each_halving_of_the_batch_keeps_fewer_activations(monkeypatch, room, rows):
    monkeypatch.setattr(sampling, "free_memory", lambda device: 16)

    def work(limit):
        if (kept := limit * sampling.steps_that_fit(limit, 1, torch.device("cpu"))) > room:
            raise torch.OutOfMemoryError
        return kept

    kept, limit, share = shrinking(work, 8, 1)
    assert limit == rows
    assert shrinking(work, limit, 1, share) == (kept, limit, share)
    assert sampling.steps_that_fit(1, 1, torch.device("cpu")) == 16


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_only_fast_gradients_may_use_tf32(clip, precision):
    seen, purifier = [], Transform(lambda audio: seen.append(torch.backends.cudnn.allow_tf32) or 0.5 * audio)
    Protector(purifier, "cpu", precision).protect([clip], Settings(steps=1))
    assert not any(seen[:-1])
    assert seen[-1] == (precision == "mixed")
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.slow
def test_rebuilt_steps_of_a_compiled_network_may_have_several_lengths(narrow, clip, monkeypatch):
    """Inductor's partitioner decides what a graph saves, which is where they used to differ."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))
    stage = narrow.with_steps(1, 1).stage2
    stage.kept_steps, rows = (
        0,
        [clip.audio[None, :samples].clone().requires_grad_() for samples in (32000, 40000)],
    )

    def gradients():
        refined = [stage(row, stage.lay_out([], row.shape[1])[None], Noise([1])) for row in rows]
        return torch.autograd.grad(sum(row.square().sum() for row in refined), rows)

    expected = gradients()
    torch.compiler.reset()
    compile_networks(stage)
    assert_same(gradients(), expected)
    torch.compiler.reset()


@pytest.mark.slow
def test_compiled_networks_give_the_same_answers(narrow, clip, monkeypatch):
    compiled = copy.deepcopy(narrow)
    compile_networks(compiled)
    assert isinstance(compiled.stage2.network.score.forward, CompiledForward)
    monkeypatch.setattr(sampling, "free_memory", lambda device: 0)
    expected = purified_and_gradient(narrow, clip)
    assert_same(purified_and_gradient(compiled, clip), expected)
    with torch.no_grad():
        assert_same(
            [compiled.draws(clip.audio[:20000], torch.zeros(157, dtype=torch.long), Noise([1, 2]))],
            expected[:1],
        )


def test_channels_last_gives_the_same_answers(narrow, clip):
    """It has its own group-norm gradient."""
    for name, parameter in narrow.stage2.named_parameters():
        if "output_layer" not in name:
            parameter.add_(0.05 * torch.randn_like(parameter))
    expected = purified_and_gradient(narrow, clip)
    assert_same(purified_and_gradient(narrow.to(memory_format=torch.channels_last), clip), expected)
