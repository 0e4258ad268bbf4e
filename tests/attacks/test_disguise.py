"""The default of `protect`: its parts, and how it holds under the standard impostor."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from model_cards import purified_similarity

import robust
from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.attacks.disguise import DISGUISE, QUIET_LEVELS, varied
from robust.catalog import load_encoder
from robust.corpus import load_clips
from robust.defenses.catalog import load_purifier
from robust.defenses.transforms import Transform
from robust.encoders.zoo import ZOO
from robust.experiments.sweep.inputs import shortest
from robust.experiments.sweep.scoring import snr
from robust.noise import Noise
from robust.verifier import Verifier

CPU = torch.device("cpu")


def gradient(protector, clip, method=DISGUISE, **limits):
    settings = Settings(method, eot=3)
    objective = replace(protector.objective(settings), **limits)
    context = protector.context(clip, settings, protector.purifier.guide(clip))
    return objective.measure([context], [clip.audio + 0.1 * clip.audio.roll(50)], 1).gradients[0]


def test_the_gradient_does_not_depend_on_the_batches(float32_protector, clip):
    clip = clip.with_audio(clip.audio[:20000])
    together, apart = (gradient(float32_protector, clip, batch_samples=size) for size in (10**6, 1))
    assert (together - apart).norm() < 0.01 * together.norm()


def test_a_draw_is_turned_down_before_the_purifier_and_up_after_it(clip):
    levels = []
    watching = Transform(lambda audio: levels.extend(audio.detach().std(1).tolist()) or audio.clone())
    watching.random = True
    protector, loud = Protector(watching, "cpu", "float32", ["ge2e"]), clip.with_audio(clip.audio[:20000])
    settings = Settings("disguise", "bpda", eot=20)
    objective = protector.objective(settings)
    levels.clear()
    measured = objective.measure([protector.context(loud, settings, torch.empty(0))], [loud.audio], 0)
    quiet = [level for level in levels if level != pytest.approx(float(loud.audio.std()))]
    assert 6 <= len(quiet) < 20
    assert QUIET_LEVELS[0] <= min(quiet) < max(quiet) <= QUIET_LEVELS[1]
    assert float(measured.owner_similarity) == pytest.approx(1, abs=1e-4)


def test_a_faint_clip_is_never_turned_up(clip):
    assert DISGUISE.volumes(0.01 * clip.audio, Noise(range(20))).tolist() == 20 * [1]


def test_one_of_the_zoo_hears_each_draw_and_all_hear_the_unpurified_audio():
    zoo = [load_encoder(name, CPU) for name in ZOO]

    def hearing(step, draw):
        return [encoder.name for encoder in zoo if DISGUISE.loss_on(encoder, step, draw)]

    assert hearing(5, None) == list(ZOO)
    for turns in ([hearing(step, 0) for step in range(3)], [hearing(0, draw) for draw in range(3)]):
        assert sorted(turns) == sorted([name] for name in ZOO)


@pytest.mark.parametrize("name", ["ge2e", "holdout"])
def test_unpurified_audio_is_held_between_a_stranger_and_the_threshold(name):
    encoder, cosines = load_encoder(name, CPU), torch.linspace(-1, 1, 201)
    embeddings = torch.stack([cosines, (1 - cosines**2).sqrt()], 1)
    held, purified = (
        DISGUISE.loss_on(encoder, 0, draw)(embeddings, torch.tensor([[1.0, 0]]), None) for draw in (None, 0)
    )
    assert encoder.stranger < cosines[held.argmin()] < encoder.threshold - 0.05
    assert (purified.diff() > 0).all()


@given(st.integers(16000, 50000), st.integers(0, 2**56))
def test_a_variation_replays_and_passes_a_gradient(samples, seed):
    audio = torch.randn(samples, generator=torch.Generator().manual_seed(0)).requires_grad_()
    changed = varied(audio, seed)
    assert torch.equal(changed, varied(audio, seed))
    assert 0.4 * samples < len(changed) < 1.1 * samples
    assert torch.autograd.grad(changed.square().sum(), audio)[0].count_nonzero() > 0.45 * samples


@pytest.mark.slow
def test_it_spends_its_budget_where_the_speech_is_and_all_of_an_eps(protector, clip):
    (shaped,) = protector.protect([clip], Settings("disguise", "none", steps=12))
    (bounded,) = protector.protect([clip], Settings("disguise", "none", steps=12, eps=0.005))
    assert 15 <= snr(clip.audio, shaped.audio) < 15.1
    assert 0.003 < (bounded.audio - clip.audio).abs().mean() <= 0.005
    levels = clip.audio.unfold(0, 800, 800).std(1)
    quiet = levels.argsort().chunk(3)[0]

    def follows_the_level(protected):
        changes = (protected.audio - clip.audio).unfold(0, 800, 800).std(1)
        return torch.stack([levels, changes]).log().corrcoef()[0, 1]  # gains multiply

    assert follows_the_level(shaped) > 0.7 > follows_the_level(bounded)

    def share_in_the_quietest_third(protected):
        energies = (protected.audio - clip.audio).unfold(0, 800, 800).square().sum(1)
        return energies[quiet].sum() / energies.sum()

    assert share_in_the_quietest_third(shaped) < 0.5 * share_in_the_quietest_third(bounded)


@pytest.fixture(scope="module")
def against_three(clip, campplus_folder, speech):
    specs = ["ge2e", f"campplus={campplus_folder}", f"openvoice={speech.parent / 'judges'}"]
    encoders = [load_encoder(spec, CPU) for spec in specs]
    return robust.protect(clip, encoder=specs), {encoder.name: encoder for encoder in encoders}


@pytest.mark.slow
@pytest.mark.parametrize("move", ["none", "phonepure"])
@pytest.mark.parametrize("name", ["ge2e", "campplus", "openvoice"])
def test_named_verifiers_are_each_defeated(against_three, clip, name, move):
    protected, encoders = against_three
    heard, encoder = next(load_purifier(move).purify([protected])).audio, encoders[name]
    assert F.cosine_similarity(encoder([heard]), encoder([clip.audio])) < encoder.threshold


@pytest.fixture(scope="module")
def disguised(speech):
    clean = shortest(load_clips(speech / "dev"), 1)[:5]
    return clean, robust.protect(clean)


@pytest.fixture(scope="module")
def verdict(disguised, tmp_path_factory):
    run = robust.evaluate(*disguised, draws=1, mos=True, out=tmp_path_factory.mktemp("run"))
    return run.moves[run.moves.method != "clean"], run.moves[run.moves.method == "clean"]


@pytest.mark.slow
@pytest.mark.parametrize("verifier", ["ge2e", "holdout"])
def test_most_clones_fail_under_every_move_of_the_standard_impostor(verdict, verifier):
    protected, clean = (moves[moves.verifier == verifier] for moves in verdict)
    assert clean.dsva.max() == 1
    assert protected.dsva.max() <= 0.4
    assert (protected.similarity < protected.threshold).all()


@pytest.mark.slow
def test_the_listener_pays_little(verdict):
    protected, clean = (moves.iloc[0] for moves in verdict)
    assert protected.snr >= 15
    assert protected.stoi >= 0.88
    assert protected.mos >= clean.mos - 0.5


@pytest.mark.slow
def test_the_informed_purifier_restores_more_of_the_voice_than_compact(disguised, campplus_folder):
    clean, protected = disguised
    for spec, margin in (("ge2e", 0), (f"campplus={campplus_folder}", 0.02)):
        judge = Verifier(CPU, load_encoder(spec, CPU))
        informed, compact = (
            purified_similarity(name, judge, protected, clean, draws=6) for name in ("informed", "phonepure")
        )
        assert informed > compact + margin
