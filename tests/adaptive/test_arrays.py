"""Arrays as users have them, through the Python and ART interfaces."""

import numpy as np
import pytest
import torch
from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
from art.defences.preprocessor import FeatureSqueezing, GaussianAugmentation
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from torch.multiprocessing.reductions import StorageWeakRef

from robust.adaptive.art_attack import AdaptiveProtection
from robust.adaptive.art_estimator import SpeakerVerifier
from robust.adaptive.bpda import BPDA
from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.arrays import padded_as
from robust.corpus import Clip
from robust.defenses.art import PurifierDefense
from robust.defenses.catalog import load_purifier
from robust.defenses.purifier import Purifier, with_gradient_of
from robust.defenses.transforms import Transform
from robust.errors import InputError

Y, SHORT, LONG = np.arange(2), 20000, 26000
QUICK = Settings(eot=1, steps=2)


class Dither(Purifier):
    """Keeps the length and words of each clip that it aligns."""

    def __init__(self):
        super().__init__()
        self.aligned = []

    def guides_and_problems(self, clips):
        self.aligned += [(clip.samples, clip.text) for clip in clips if clip.name != "probe"]
        return super().guides_and_problems(clips)

    def forward(self, audio, guidance, noise):
        return audio + 0.003 * noise.like(audio, "dither")


def defense(purifier=None, **options):
    return PurifierDefense(purifier or Dither(), device_type="cpu", **options)


def estimator(enrolment, *chain, **options):
    return SpeakerVerifier(enrolment, chain, device_type="cpu", precision="float32", **options)


def protected(x, *chain, mask=None, **options):
    return AdaptiveProtection(estimator(x, *chain), steps=2, **options).generate(x, mask=mask)


@pytest.fixture(scope="module")
def ragged(demo):
    rows = [demo[2].audio[3000 : 3000 + SHORT].numpy(), demo[4].audio[3000 : 3000 + LONG].numpy()]
    return np.fromiter(rows, object)


@pytest.fixture(scope="module")
def x(ragged):
    return np.stack([np.pad(row, (0, LONG - len(row))) for row in ragged])


@pytest.fixture(scope="module")
def dithering():
    return Protector(Dither(), "cpu", "float32")


CALLS = {
    "purify": lambda x: defense()(x)[0],
    "purifier's gradient": lambda x: defense().estimate_gradient(x, x),
    "loss gradient": lambda x: estimator(x, defense(), eot=2).loss_gradient(x, Y),
    "protect": lambda x: protected(x, defense(), snr=20),
    "after ART's step": lambda x: protected(x, FeatureSqueezing((-1, 1), 12), defense()),
    "python": lambda x: Protector(Dither(), "cpu").protect(x, Settings(eot=1, steps=2, masking=-10)),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_padded_row_gives_the_unpadded_ones_result_and_stays_silent(x, ragged, call):
    padded, whole = CALLS[call](x), CALLS[call](ragged)
    assert (padded.dtype, whole.dtype) == (np.float32, object)
    assert [len(row) for row in whole] == [SHORT, LONG]
    assert not padded[0, SHORT:].any()
    assert np.array_equal(padded[0, :SHORT], whole[0])
    assert np.array_equal(padded[1], whole[1])


def test_padding_at_either_end_changes_no_score(x, ragged):
    for given in (x, np.pad(x, [(0, 0), (5000, 9000)]), x.astype(np.float64), x.astype(object)):
        scoring, plain = estimator(given, defense()), estimator(ragged, defense())
        assert np.array_equal(scoring.predict(given), plain.predict(ragged))
        assert np.array_equal(scoring.compute_loss(given, Y), plain.compute_loss(ragged, Y))


def test_a_padded_clip_is_protected_as_the_unpadded_one(dithering, ragged):
    settings = Settings(eot=1, steps=2, snr=20)
    (plain,) = dithering.protect([Clip("a", ragged[0])], settings)
    (padded,) = dithering.protect([Clip("a", np.pad(ragged[0], (400, 9000)))], settings)
    assert torch.equal(padded.audio, torch.nn.functional.pad(plain.audio, (400, 9000)))
    assert dithering.purifier.aligned[-1] == (SHORT, None)


def test_a_word_before_digital_silence_is_protected(dithering, ragged):
    word = Clip("a", np.pad(ragged[0][:8000], (0, 30000)))
    change = dithering.protect([word], QUICK)[0].audio - word.audio
    assert change[:8000].abs().mean() > 0.001
    assert not change[8000:].any()


def test_stock_attacks_leave_padding_silent_and_take_object_arrays(x, ragged):
    pgd = ProjectedGradientDescent(
        estimator(x, defense()), eps=0.01, eps_step=0.005, max_iter=2, verbose=False
    )
    change = pgd.generate(x, Y) - x
    assert np.abs(change[0, :SHORT]).max() > 0.009
    assert not change[0, SHORT:].any()
    pgd.set_params(num_random_init=1)
    assert not pgd.generate(x, Y, mask=x != 0)[0, SHORT:].any()
    attacked = FastGradientMethod(estimator(ragged, defense()), eps=0.01).generate(ragged, Y)
    for row, clean in zip(attacked, ragged, strict=True):
        assert np.abs(row - clean).max() == pytest.approx(0.01, rel=1e-3)


def test_a_row_keeps_its_words_when_an_attack_fills_its_padding(x):
    defended = defense()
    defended.enrol(x, ["one", "two"])
    defended(x)
    assert defended.purifier.aligned == [(SHORT, "one"), (LONG, "two")]
    defended(x + np.random.default_rng(0).uniform(-0.01, 0.01, x.shape))
    defended(x[:, ::-1][1:])
    assert defended.purifier.aligned[2:] == [(LONG, "one"), (LONG, None)]


def test_float64_comes_back_within_its_budget(dithering, x):
    precise = x.astype(np.float64) * 0.9
    for result in (protected(precise, defense()), dithering.protect(precise, QUICK)):
        assert result.dtype == np.float64
        assert 0.0099 < np.abs(result - precise).max() <= 0.01
    assert defense()(precise)[0].dtype == estimator(x).loss_gradient(precise, Y).dtype == np.float64
    assert dithering.protect(torch.from_numpy(precise), QUICK).dtype == torch.float64
    assert [row.dtype for row in dithering.protect(list(precise), QUICK)] == [np.float64] * 2


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: 32768 * x, r"\[0\]: samples reach"),
        (lambda x: x * [[1], [0]], r"\[1\]: is silent"),
        (lambda x: x * (np.arange(LONG) < 8000), r"\[0\]: too short"),
        (lambda x: x * [[1], [np.nan]], r"\[1\]: has non-finite"),
        (lambda x: (32768 * x).astype(np.int16), "int16"),
        (lambda x: x[0], "shape"),
        (lambda x: x[:0], "no clips"),
    ],
)
def test_what_a_file_may_not_hold_is_refused_everywhere(dithering, x, spoil, cause):
    scoring = estimator(x, defense())
    for call in (
        estimator,
        scoring.predict,
        lambda bad: scoring.loss_gradient(bad, Y),
        lambda bad: scoring.compute_loss(bad, Y),
        lambda bad: scoring.similarity(bad, Y[:1]),
        defense(),
        lambda bad: defense().forward(torch.from_numpy(bad)),
        lambda bad: defense().enrol(bad, ["", ""]),
        AdaptiveProtection(scoring).generate,
        lambda bad: dithering.protect(bad, QUICK),
    ):
        with pytest.raises(InputError, match=cause):
            call(spoil(x))


@pytest.mark.parametrize("budget", [{"eps": 0.01}, {"snr": 20}, {"masking": -10}], ids=str)
def test_only_unmasked_samples_change(x, budget):
    mask = np.arange(LONG) % 8000 < 4000
    change = protected(x, defense(), mask=mask, **budget) - x
    assert not change[:, ~mask].any()
    assert (change[1, mask] != 0).mean() > 0.99
    if "snr" in budget:
        assert 20 <= 10 * np.log10(x[1].var() / np.square(change[1]).mean()) < 20.1


def test_a_mask_may_be_numbers_for_each_row(x, ragged):
    result = protected(x, mask=np.array([[0.0], [0.5]]))
    assert np.array_equal(result[0], x[0])
    assert np.abs(result[1] - x[1]).max() > 0.0099
    masks = np.fromiter([np.zeros(SHORT), np.ones(LONG)], object)
    assert np.array_equal(protected(ragged, mask=masks)[1], result[1])
    for bad in (np.ones(7), -np.ones(LONG), np.ones((1, 2, LONG))):
        with pytest.raises(InputError, match="mask: expected"):
            protected(x, mask=bad)


def noisy_chain(**options):
    augmenting = GaussianAugmentation(0.003, augmentation=False, apply_fit=False, apply_predict=True)
    return defense(**options), augmenting, defense()


def test_one_seed_governs_a_chain(x):
    def scores(seed=None, **options):
        return estimator(x, *noisy_chain(**options), seed=seed).predict(x)

    before = np.random.get_state()[1].copy()
    assert np.array_equal(scores(), scores())
    assert np.array_equal(scores(3), scores(np.int64(3)))
    assert not np.array_equal(scores(), scores(3))
    assert np.array_equal(np.random.get_state()[1], before)
    scoring = estimator(x, noisy_chain()[1])
    assert not np.array_equal(scoring.predict(x), scoring.predict(x))
    with pytest.raises(InputError, match="would override"):
        estimator(x, defense(seed=1), seed=2)


def test_an_attack_repeats_and_follows_its_own_seed_or_the_chains(x):
    attack = AdaptiveProtection(estimator(x, *noisy_chain(seed=5)), steps=2)
    first = attack.generate(x)
    assert np.array_equal(attack.generate(x), first)
    assert np.array_equal(protected(x, *noisy_chain(), seed=5), first)
    assert not np.array_equal(protected(x, *noisy_chain()), first)


def test_two_defences_do_not_share_noise(x):
    twice = estimator(x, defense(), defense())._apply_preprocessing(x, None)[0]
    assert (twice - x)[1].std() == pytest.approx(0.003 * 2**0.5, rel=0.03)


def test_arguments_without_effect_are_refused(dithering, x, demo):
    scoring, aimed = estimator(x), Settings(gradient="none", steps=1, targeted=True)
    for call, cause in (
        (lambda: dithering.protect(demo[:1], QUICK, demo[-1:]), "aims at none"),
        (lambda: dithering.protect(demo[:2], aimed, demo[-1:]), "one for each of 2"),
        (lambda: dithering.protect(demo[:1], aimed, demo[-2:]), "one for each of 1"),
        (lambda: dithering.protect(demo[:1], aimed, [Clip("loud", 32768 * x[1])]), "loud: samples reach"),
        (lambda: AdaptiveProtection(scoring).generate(x, 1 - Y), "targeted=True"),
        (lambda: AdaptiveProtection(scoring).generate(x, Y[:1]), "each of 2 rows"),
        (lambda: AdaptiveProtection(scoring).generate(x, Y, x_init=x), "unknown options x_init"),
        (lambda: AdaptiveProtection(scoring, max_iter=3), "unknown options max_iter"),
        (lambda: AdaptiveProtection(scoring, gradient="none", eot=8), "eot 8"),
        (lambda: scoring.similarity(x, Y - 1), "classes from 0 to 2"),
        (lambda: scoring.loss_gradient(x, Y, mask=x), "unknown options mask"),
        (lambda: estimator(x, GaussianAugmentation()), "would never run"),
        (lambda: defense().enrol(x, "ab"), "a list with one for each"),
    ):
        with pytest.raises(InputError, match=cause):
            call()
    attack = AdaptiveProtection(scoring, steps=1)
    assert np.array_equal(attack.generate(x, Y), attack.generate(x))


def straight_through():
    return Transform(lambda audio: with_gradient_of((128 * audio).round() / 128, audio))


def test_a_false_gradient_is_refused_unless_it_is_declared(x):
    for call in (
        lambda step: step.estimate_gradient(x, x),
        lambda step: estimator(x, step).loss_gradient(x, Y),
        lambda step: protected(x, defense(), step),
    ):
        with pytest.raises(InputError, match="wrap it in BPDA"):
            call(defense(straight_through()))
        for declared in (BPDA(straight_through()), load_purifier("quantise+mean")):
            assert call(defense(declared)).any()
    assert protected(x, defense(straight_through()), gradient="bpda").any()
    assert estimator(x, defense(straight_through())).predict(x).any()


def test_a_step_of_arts_kind_that_rounds_is_refused(x):
    class Rounding(PreprocessorPyTorch):
        def forward(self, x, y=None):
            return (128 * x).round() / 128, y

    with pytest.raises(InputError, match="Rounding: its gradient is zero"):
        protected(x, Rounding("cpu"))


def test_a_protected_corpus_is_not_held_a_second_time(clip, monkeypatch):
    made, held = [], []

    def watched(*arguments):
        made.append(StorageWeakRef((row := padded_as(*arguments)).untyped_storage()))
        held.append(sum(not storage.expired() for storage in made))
        return row

    monkeypatch.setattr("robust.adaptive.protection.padded_as", watched)
    monkeypatch.setattr("robust.devices.CPU_WORKING_MEMORY", 1)
    x = np.stack([clip.audio[:SHORT].numpy()] * 10)
    protected = Protector(Dither(), "cpu").protect(x, Settings(gradient="none", steps=1))
    assert 0 < np.abs(protected - x).max(1).min() <= 0.01
    assert max(held) < len(x)
