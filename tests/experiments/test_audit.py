"""`protect`'s closing verdict."""

import json

import pytest

from robust.__main__ import main
from robust.audio import write_audio
from robust.experiments.files.audit import verdict_of, verdict_table


def tried(similarity, excerpt="a", counted=True, purifier="none", verifier="ge2e", voice_match=0):
    return {
        **{
            "mix": "",
            "cloner": "converter",
            "base_cloner": "converter",
            "weights": "compact",
            "impostor": "standard-2",
        },
        **{
            "excerpt": excerpt,
            "counted": counted,
            "purifier": purifier,
            "verifier": verifier,
            "attacked": True,
        },
        **{"similarity": similarity, "accepted": int(similarity >= 0.7), "voice_match": voice_match},
        **{"threshold": 0.7, "near": 0.67},
    }


@pytest.mark.parametrize(
    ("rows", "verdict", "accepted"),
    [
        ([tried(0.5), tried(0.6, purifier="quieter")], "protected", 0),
        ([tried(0.5) | {"impostor": "paper"}], "not fully tried", 0),
        ([tried(0.5), tried(0.68)], "borderline", 0),
        ([tried(0.5, voice_match=1)], "borderline", 0),
        ([tried(0.8), tried(0.5), tried(0.75, purifier="quieter")], "not protected", 2),
        ([tried(0.5), tried(0.8, verifier="holdout")], "not protected", 0),
        ([tried(0.5), tried(0.8, "b", counted=False)], "not protected", 1),
        ([tried(0.5, counted=False)], "cannot be judged", None),
        ([tried(0.5), tried(0.5, "b", False), tried(0.5, "c", False)], "cannot be judged", None),
    ],
)
def test_a_file_is_protected_only_if_its_control_passes_and_no_clone_comes_near(rows, verdict, accepted):
    measured = verdict_of(rows)
    assert (measured["verdict"], measured["accepted"]) == (verdict, accepted)
    table = verdict_table([("a", 20, measured)], "")
    assert table.lines[0][2] == verdict
    assert "no verifier that was not attacked" in " ".join(table.notes)


def test_the_move_that_did_best_is_named():
    rows = [
        tried(0.9),
        tried(0.5),
        *2 * [{**tried(0.71, purifier="quieter"), "cloner": "unfitted", "mix": "left"}],
    ]
    assert verdict_of(rows)["move"] == "left: quieter, unfitted"


def measured(folder, audio, words, *options):
    write_audio(folder / "in.wav", audio)
    (folder / "in.txt").write_text(words)
    assert main(["protect", str(folder / "in.wav"), "--out", str(folder / "out"), *options]) == 0
    return json.loads((folder / "out/in.json").read_text())["measured"]


@pytest.mark.slow
def test_a_file_that_only_the_standard_impostor_clones_is_not_called_protected(tmp_path, clip, capsys):
    verdict = measured(tmp_path, clip.audio, clip.text, "--method", "adaptive", "--snr", "20", "--eot", "1")
    assert verdict["verdict"] == "not protected"
    assert verdict["purifier"] not in ("none", "stage1", "phonepure")
    assert verdict["move"] in capsys.readouterr().out
    assert [(other["verifier"], other["attacked"]) for other in verdict["other_verifiers"]] == [
        ("holdout", False)
    ]


@pytest.mark.slow
def test_a_file_whose_clean_clone_fails_cannot_be_judged(tmp_path, clip, capsys):
    clipped = (200 * clip.audio).clamp(-1, 1)
    verdict = measured(tmp_path, clipped, clip.text, "--snr", "60", "--steps", "1", "--impostor", "paper")
    assert (verdict["verdict"], verdict["accepted"]) == ("cannot be judged", None)
    assert "cannot be judged" in capsys.readouterr().out


def test_a_verdict_names_each_set_of_weights_once():
    rows = [tried(0.5) | {"weights": label} for label in ("compact", "informed", "compact, informed")]
    assert verdict_of(rows)["weights"] == "compact, informed"
