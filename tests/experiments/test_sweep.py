import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from robust.__main__ import main
from robust.audio import read_audio
from robust.experiments.run_folder import csv_field
from robust.experiments.summary import summarise, with_counted
from robust.experiments.sweep import Sweep


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def data(tmp_path_factory, demo):
    folder = tmp_path_factory.mktemp("data")
    for name, clip in (("=ann/a", demo[2]), ("=ann/b", demo[1]), ("bo/a", demo[4])):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(clip.path, folder / f"{name}.flac")
        (folder / f"{name}.txt").write_text(clip.text)
    return folder


def arguments(data, out, *more):
    quick = ["--eot", "1", "--steps", "2", "--draws", "2", "--per-speaker", "1", "--device", "cpu"]
    return [*quick, "--targeted", "--data", str(data), "--out", str(out), *more]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, data):
    out = tmp_path_factory.mktemp("run")
    script = Path(__file__).parents[2] / "experiments" / "adaptive.py"
    done = subprocess.run(
        [sys.executable, script, *arguments(data, out)], capture_output=True, text=True, cwd=out.parent
    )
    assert done.returncode == 0, done.stderr
    assert "adaptive, exact" in done.stdout
    return out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_default_sweep_has_both_gradients_and_three_controls(finished):
    summary, results = table(finished / "summary.csv"), table(finished / "results.csv")
    cells = [
        ("clean", "none"),
        ("noise", "none"),
        ("adaptive", "none"),
        ("adaptive", "bpda"),
        ("adaptive", "exact"),
    ]
    assert [(row["method"], row["gradient"], row["purifier"]) for row in summary] == [
        (*cell, purifier) for cell in cells for purifier in ("none", "stage1", "phonepure")
    ]
    assert len(results) == len(cells) * 2 * (1 + 2 + 2)
    assert summary[0]["dsva"] == "1"
    assert all(float(row["dsva_low"]) <= float(row["dsva"]) <= float(row["dsva_high"]) for row in summary)
    assert {(row["weights"], row["cloner"], row["verifier"]) for row in results} == {
        ("compact", "converter", "ge2e")
    }
    assert all(row["decoy"] for row in results if row["method"] == "adaptive")
    assert {row["clip"] for row in results if row["other_clips_similarity"]} == {"'=ann/a"}
    assert {path.name for path in finished.glob("*.png")} == {"dsva_vs_eot.png", "dsva_vs_eps.png"}


def test_dsva_scores_the_saved_clone_against_the_clean_clip(finished, data, verifier):
    wanted = {"gradient": "exact", "purifier": "phonepure", "clip": "bo/a", "draw": "0"}
    (row,) = (row for row in table(finished / "results.csv") if wanted.items() <= row.items())
    audio, clean = finished / "audio" / "adaptive_exact_eot1_eps0.01", read_audio(data / "bo/a.flac")
    for folder, column in (("clone-phonepure", "similarity"), ("phonepure", "voice_similarity")):
        assert verifier.similarity(read_audio(audio / folder / "bo/a.wav"), clean) == pytest.approx(
            float(row[column]), abs=1e-3
        )
    assert "amiable" in (audio / "clone-phonepure/bo/a.txt").read_text()


def test_rerun_computes_only_missing_cells_and_gives_the_same_results(run, data, monkeypatch):
    before, ran, run_cell = (run / "results.csv").read_text(), [], Sweep.run_cell
    (run / "cells" / "adaptive_bpda_eot1_eps0.01.json").unlink()
    monkeypatch.setattr(
        Sweep, "run_cell", lambda self, cell, *rest: ran.append(cell.name) or run_cell(self, cell, *rest)
    )
    assert main(["adaptive", *arguments(data, run)]) == 0
    assert ran == ["adaptive_bpda_eot1_eps0.01"]
    assert (run / "results.csv").read_text() == before


def test_other_settings_are_never_mixed_in(run, data, capsys):
    assert main(["adaptive", *arguments(data, run, "--seed", "1", "--steps", "3")]) == 2
    assert "was made with other steps, seed" in capsys.readouterr().err
    assert json.loads((run / "settings.json").read_text())["settings"]["seed"] == 0


def test_a_busy_folder_is_refused(run, data, capsys):
    with FileLock(run / ".lock"):
        assert main(["adaptive", *arguments(data, run)]) == 2
    assert "another process" in capsys.readouterr().err


def test_summary_counts_clonable_clips_and_the_best_draw():
    def row(method, purifier, clip, accepted):
        cell = {"method": method, "gradient": "none", "eot": 0, "eps": 0, "steps": 0, "purifier": purifier}
        unused = [
            "weights",
            "cloner",
            "verifier",
            "other_clips_accepted",
            "similarity",
            "voice_similarity",
            "snr",
            "stoi",
        ]
        return {
            **cell,
            **dict.fromkeys(unused),
            "clip": clip,
            "speaker": clip,
            "accepted": accepted,
            "voice_match": 1,
            "alignment_problem": None,
        }

    rows = [row("clean", "none", clip, accepted) for clip, accepted in zip("abc", (1, 1, 0), strict=True)]
    rows += [
        row("noise", "phonepure", clip, accepted)
        for clip, accepted in zip("aabbcc", (0, 1, 0, 0, 1, 1), strict=True)
    ]
    rows += [row("noise", "none", clip, 0) for clip in "abc"]
    _, purified, plain = summarise(with_counted(rows))
    assert [purified[key] for key in ("dsva", "dsva_any_draw", "clips", "clips_left_out", "voice_match")] == [
        0.25,
        0.5,
        2,
        1,
        1,
    ]
    assert (plain["dsva"], plain["dsva_worst_purifier"]) == (0, 0.25)


def test_names_stay_text_in_a_spreadsheet():
    assert [csv_field(value) for value in ("=1+1", "@a", "a=b", -1.5)] == ["'=1+1", "'@a", "a=b", "-1.5"]
