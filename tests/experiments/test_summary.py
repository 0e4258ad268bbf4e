import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import AWKWARD, ROOT, table
from stored import MOVES, at_rate, attempt, cell, clips_of, store

import robust
from robust.errors import InputError
from robust.experiments.report import publish, summary
from robust.experiments.report.statistics import speaker_interval

TEN = clips_of(10)
CLEAN = cell("clean", at_rate(1, TEN))


@pytest.fixture
def load(tmp_path):
    return lambda *cells, **more: robust.load_run(store(tmp_path / "run", *cells, **more))


def ours(run):
    return run.moves[run.moves.steps > 0]


def test_each_verifier_counts_its_clonable_clips_and_the_best_draw(load):
    other = [attempt("none", clip, 1, verifier="ecapa") for clip in ("a/", "b/", "c/")]
    clean = [attempt("none", f"{clip}/", accepted) for clip, accepted in zip("abc", (1, 1, 0), strict=True)]
    rows = [attempt("phonepure", f"{c}/", hit) for c, hit in zip("aabbcc", (0, 1, 0, 0, 1, 1), strict=True)]
    rows += [row | {"accepted": 0} for row in clean + other]
    run = load(cell("clean", clean + other), cell("mine", rows), impostor=None)
    purified, plain, second = ours(run).to_dict("records")
    keys = ("dsva", "dsva_any_draw", "clips", "clips_left_out", "voice_match", "draws")
    assert [purified[key] for key in keys] == [0.25, 0.5, 2, 1, 1, 2]
    assert (plain["dsva"], plain["dsva_worst_purifier"]) == (0, 0.25)
    assert (second["measure"], second["clips"], second["dsva_worst_purifier"]) == ("xSVA", 3, 0)
    assert run.moves.dsva_best_move.isna().all()


def test_the_best_move_is_one_move_and_any_move_is_each_draws_union(load):
    outcomes, clips = {"none": "1000", "quieter": "00111000", "reversal": "00000110"}, clips_of(4)
    rows = [
        attempt(move, clip, int(mark), accepted_as=[1, 2] if mark == "1" else [])
        for move, marks in outcomes.items()
        for clip, mark in zip(sorted(clips * (len(marks) // 4)), marks, strict=True)
    ]
    rows += [attempt("none", c, 0, accepted_as=[2, 3] * (c == clips[0]), cloner="unfitted") for c in clips]
    moves = ours(load(cell("clean", at_rate(1, clips, outcomes)), cell("mine", rows), suite=outcomes))
    assert set(zip(moves.best_move, moves.dsva_best_move, moves.dsva_any_move, strict=True)) == {
        ("quieter", 3 / 8, 7 / 8)
    }
    first = moves.iloc[0]
    assert (first.false_accepts_best_move, first.false_accepts_any_move) == (6 / 32, 16 / 32)
    assert first.dsva_best_move_high == moves.dsva_high.max()
    assert first.dsva_any_move_low < 7 / 8 < first.dsva_any_move_high


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.booleans(), min_size=9, max_size=9))
def test_no_move_beats_the_verdict(outcomes):
    clean = at_rate(1, clips_of(3))
    rows = [attempt(row["purifier"], row["clip"], hit) for row, hit in zip(clean, outcomes, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        moves = robust.load_run(store(Path(folder), cell("clean", clean), cell("mine", rows))).moves
    assert moves.eval("dsva <= dsva_best_move <= dsva_any_move and dsva_high <= dsva_best_move_high").all()


@pytest.mark.parametrize(
    ("speakers", "count"), [([""] * 20, 1), (["ann"] * 20, 1), (["ann", "bo", *[""] * 18], 2)]
)
def test_unknown_speakers_never_narrow_an_interval(load, speakers, count):
    clips = [f"{speaker}/{clip}" for clip, speaker in enumerate(speakers)]
    row = ours(load(cell("clean", at_rate(1, clips)), cell("mine", at_rate(0, clips)))).iloc[0]
    assert row.speakers == count
    assert row.dsva_high > {1: 0.8, 2: 0.6}[count]


@pytest.mark.parametrize("speakers", [5, 12, 25])
@pytest.mark.parametrize("rate", [0.03, 0.2, 0.5, 0.95])
def test_the_speaker_interval_covers_when_a_speakers_clips_go_together(speakers, rate):
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        trials = generator.integers(1, 9, speakers)
        hits = generator.binomial(trials, generator.beta(rate, 1 - rate, speakers))
        low, high = speaker_interval(hits, trials)
        covered.append(low <= rate <= high)
    assert np.mean(covered) > 0.9  # 0.95, less four standard errors of this simulation


def test_separation_is_the_mean_distance_between_speakers(load, monkeypatch):
    monkeypatch.setattr(summary, "BATCH_ROWS", 2)
    voices, speakers = np.random.default_rng(0).normal(size=(5, 3)), "aabbc"
    voices /= np.linalg.norm(voices, axis=1, keepdims=True)
    pairs = [1 - voices[i] @ voices[j] for i in range(5) for j in range(5) if speakers[i] != speakers[j]]
    rows = [attempt("none", f"{speakers[i]}/{i}", 1, voice=list(voices[i])) for i in range(5)]
    assert load(cell("clean", rows), impostor=None).summary.separation[0] == pytest.approx(np.mean(pairs))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_clips(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "BATCH_ROWS", 300)
    peaks, draws = [], 30
    for each in (2, 15, 55):  # the first fills the caches
        rows = at_rate(1, clips_of(2, each), ["none"]) * draws
        folder = store(tmp_path / str(each), cell("clean", rows), suite=["none"])
        tracemalloc.start()
        assert robust.load_run(folder).summary.clips[0] == 2 * each
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    frame_bytes = 80 * draws * 8 * len(summary.RESULT_COLUMNS)  # the least that the added rows would take
    assert peaks[2] - peaks[1] < frame_bytes / 2


def test_seeds_have_their_own_rows_and_controls_and_are_pooled_to_be_shown(load):
    run = load(
        CLEAN,
        cell("clean", at_rate(0.5, TEN), seed=7),
        cell("mine", at_rate(0.2, TEN)),
        cell("mine", at_rate(0.4, TEN), seed=7),
    )
    rows = ours(run).query("purifier == 'none'")
    assert rows[["seed", "clips", "dsva"]].to_numpy().tolist() == [[0, 10, 0.2], [7, 5, 0.8]]
    assert (run.dsva(), run.dsva("none", seed=7)) == (6 / 15, 0.8)
    assert "dSVA 0.40" in run.verdict
    assert "10 speakers, seeds 0, 7 pooled" in run.verdict
    assert all("Seeds 0, 7 are pooled within speakers." in str(table) for table in run.tables)
    assert [len(table.lines) for table in run.tables] == [2, 3, 2]


def test_a_seed_without_its_clean_control_is_left_out(load):
    run = load(CLEAN, cell("mine", at_rate(0.2, TEN)), cell("mine", at_rate(1, TEN), seed=1))
    assert set(run.moves.seed) == {0}
    assert "seed1: unfinished" in run.warnings[0]


def test_steps_and_a_users_own_budget_tell_protections_apart(load):
    run = load(
        CLEAN,
        *(cell("mine", at_rate(1 / steps, TEN), steps=steps, budget="a 3") for steps in (2, 10)),
        cell("shared", at_rate(0, TEN), fitted_on=4),
        cell("clean", at_rate(0.3, TEN), budget=None),
    )
    labels = ["clean", "mine, none, 2 steps, a 3", "mine, none, 10 steps, a 3", "shared, none, eps 0.01"]
    assert [line[0] for line in run.tables[1].lines] == [*labels, "clean (given)"]
    assert run.dsva(steps=10, eps=None) == 0.1
    assert set(run.results.fitted_on.dropna()) == set(run.summary.fitted_on.dropna()) == {4}
    assert "fitted to 4 or more other clips" in str(run)


def test_dsva_is_of_one_protection_and_by_default_of_its_best_move(load):
    rates = dict(zip(MOVES, (0, 0.7, 0.3), strict=True))
    run = load(CLEAN, cell("mine", at_rate(rates, TEN)), cell("mine", at_rate(0.1, TEN), "exact", 1))
    assert (run.dsva(eot=0), run.dsva("phonepure", eot=0), run.dsva(method="clean")) == (0.7, 0.3, 1)
    with pytest.raises(InputError, match=r"2 match.*mine, exact, EOT 1"):
        run.dsva()
    with pytest.raises(InputError, match="none matches"):
        run.dsva("lowpass", eot=0)


def test_a_runs_frames_hold_true_values_and_opening_it_writes_nothing(tmp_path):
    clips = [f"{AWKWARD}/1", "007/NA", "loose"]
    folder = store(tmp_path, cell("clean", at_rate(1, clips)), cell("=mine", at_rate(0, clips)))
    before = set(folder.rglob("*"))
    run = robust.load_run(str(folder))
    assert "results" not in vars(run)
    assert set(run.results["clip"]) == set(clips)
    assert set(run.attempts.speaker) == {AWKWARD, "007", ""}
    assert list(run.summary.method.unique()) == ["clean", "=mine"]
    assert run.results.decoy.isna().all()
    assert set(folder.rglob("*")) == before


@pytest.mark.parametrize("stored", ["format1", "format2", "format3.tar.xz"])
def test_earlier_runs_keep_every_column_and_value(tmp_path, monkeypatch, stored):
    monkeypatch.setattr(publish, "plots_of", lambda *results: [])
    monkeypatch.setattr(summary, "BATCH_ROWS", 100)
    source, run = ROOT / "tests/data" / stored, tmp_path / "run"
    shutil.copytree(source, run) if source.is_dir() else shutil.unpack_archive(source, run, filter="data")
    released = {file.name: table(file) for file in run.glob("*.csv")}
    opened = robust.report(str(run))
    for name, rows in released.items():
        assert all(then.items() <= now.items() for then, now in zip(rows, table(run / name), strict=True))
    for name in ("summary", "moves", "results", "attempts"):
        frame, saved = getattr(opened, name), pd.read_csv(run / f"{name}.csv")
        assert list(frame) == list(saved)
        assert frame.similarity.to_numpy() == pytest.approx(saved.similarity, abs=1e-5, nan_ok=True)


def exact(rate, budget="eps 0.01", gradient="exact", **more):
    return cell("mine", at_rate(rate, TEN), gradient, int(gradient != "none"), budget, **more)


NOISE, SETTLED = cell("noise", at_rate(0.9, TEN)), 0.3 + 0.7 * 0.8 ** np.arange(40)
MUTE = cell("clean", at_rate(1, TEN) + at_rate(0, TEN, cloner="mute", base_cloner="mute"))


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        ([MUTE], "accepts no clean clone by mute"),
        ([CLEAN, exact(0.1, curves={"similarity": np.linspace(1, 0.2, 40)})], "it was still gaining"),
        ([CLEAN, exact(0.1, curves={"loss": [2, 1], "similarity": [np.nan] * 2})], "in so few steps"),
        ([CLEAN, NOISE, exact(0.9)], "noise of that budget does as well"),
        ([CLEAN, NOISE, exact(0.9, encoders=None, attacked=0)], "noise of that budget does as well"),
        ([CLEAN, exact(0.5, "eps 0.005"), exact(0.7)], "does worse than eps 0.005"),
        ([CLEAN, exact(0.1, "snr 30"), exact(0.5, "snr 20")], "does worse than snr 30"),
        ([CLEAN, exact(0.1), exact(0.1, gradient="bpda")], "does no better than BPDA"),
        ([CLEAN, exact(0.1), exact(0.1, gradient="none")], "no better than not adapting"),
        (
            [CLEAN, exact(0.1, steps=16), exact(0.1, gradient="none"), exact(0.9, gradient="none", steps=2)],
            "no better than not adapting",
        ),
        ([CLEAN, cell("mine", at_rate(0, TEN, [*MOVES, "mean"]))], "Only some cells have faced mean"),
    ],
)
def test_each_kind_of_unsound_run_gets_its_warning(load, cells, warning):
    (given,) = load(*cells).warnings
    assert warning in given


def test_a_sound_run_gets_none_and_other_steps_are_no_rivals(load):
    sound = [NOISE, exact(0.5, "eps 0.005"), exact(0.1, curves={"similarity": SETTLED})]
    assert load(CLEAN, *sound, exact(0.8, steps=9), exact(0, gradient="bpda", steps=99)).warnings == []


def test_steps_that_differ_at_one_eot_size_are_named(load):
    assert "16 steps" in str(load(CLEAN, exact(0.5), exact(0.5, steps=16)))


def test_steps_that_only_follow_the_eot_size_leave_one_curve(load):
    sizes = (cell("mine", at_rate(0.5, TEN), "exact", eot, steps=steps) for eot, steps in ((1, 40), (15, 16)))
    run = load(CLEAN, *sizes)
    assert "16 steps" not in str(run)
    assert [plot.name for plot in run.plots] == ["dsva_by_move", "dsva_vs_eot"]
