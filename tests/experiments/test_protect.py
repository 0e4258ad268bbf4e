"""`protect` on recordings as people make them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

from robust.__main__ import main
from robust.adaptive.recordings import fades, spans
from robust.audio import RATE, read_audio, resampled, write_audio
from robust.corpus import Clip, save_clip
from robust.defenses.phonepure import PhonePuRe
from robust.encoders.zoo import ZOO
from robust.experiments.files import protect as protecting
from robust.experiments.sweep.scoring import snr
from robust.noise import Noise

BRIEFLY = ["--gradient", "none", "--impostor", "none", "--workers", "1"]


def protect(folder, samples, rate, *options):
    """The samples as stored, as protected, and the record of it."""
    soundfile.write(folder / "in.wav", samples, rate, "PCM_24")
    assert main(["protect", str(folder / "in.wav"), "--out", str(folder / "out"), *options]) == 0
    (clean, _), (protected, saved_rate) = (soundfile.read(folder / name) for name in ("in.wav", "out/in.wav"))
    assert (saved_rate, protected.shape) == (rate, clean.shape)
    return clean, protected, json.loads((folder / "out/in.json").read_text())


def decibels(clean, protected):
    return 10 * np.log10(np.square(clean - clean.mean(0)).sum() / np.square(protected - clean).sum())


def at_16_khz(samples, rate):
    return resampled(torch.from_numpy(samples).float().contiguous(), rate, RATE)


@given(st.integers(RATE, 700 * RATE))
def test_segments_blend_into_one_another(samples):
    total = torch.zeros(samples)
    for span in spans(samples):
        total[span] += fades(span, samples)
        assert RATE <= span.stop - span.start < 7 * RATE
    assert torch.allclose(total, torch.tensor(1.0))


@pytest.mark.slow
def test_any_excerpt_of_a_quiet_stereo_recording_is_protected(tmp_path, demo, verifier, purifier, capsys):
    speech = soxr.resample(torch.cat([demo[1].audio, demo[2].audio]).numpy(), RATE, 44100)
    clean, protected, record = protect(
        tmp_path, np.stack([0.4 * speech, 0.3 * speech], 1), 44100, "--impostor", "paper"
    )
    assert 12 <= decibels(clean, protected) < 13
    assert record["snr"] == pytest.approx(decibels(clean, protected), abs=0.01)
    assert record["measured"]["similarity"] < verifier.threshold
    assert f"{record['snr']:.1f}" in capsys.readouterr().out
    clean, protected = (at_16_khz(samples[:, 0], 44100) for samples in (clean, protected))
    assert verifier.similarity(clean, protected) < verifier.threshold
    for start in range(777, len(clean) - 5 * RATE, 15000):
        original, excerpt = clean[start : start + 5 * RATE], protected[start : start + 5 * RATE]
        for gain in (1, 2.5):
            phones = purifier.guide(Clip("excerpt", original))
            heard = [gain * excerpt, *purifier.draws(gain * excerpt, phones, Noise([start]))]
            assert (verifier.embed(heard) @ verifier.embed([gain * original])[0]).max() < verifier.threshold


@pytest.mark.slow
@pytest.mark.parametrize("rate", [8000, 48000])
def test_eps_holds_in_the_saved_file_and_still_protects(tmp_path, clip, verifier, rate):
    speech = soxr.resample(clip.audio.numpy(), RATE, rate)
    quick = ["--method", "adaptive", "--eps", "0.004", "--steps", "20", *BRIEFLY]
    clean, protected, _ = protect(tmp_path, np.stack([speech, 0 * speech], 1), rate, *quick)
    assert 0.0039 < np.abs(protected - clean).max() <= 0.004
    assert not protected[:, 1].any()
    assert verifier.similarity(*(at_16_khz(samples[:, 0], rate) for samples in (clean, protected))) < 0.55


@pytest.mark.slow
def test_two_voices_on_two_channels_are_each_protected_and_silence_stays(tmp_path, demo, verifier):
    voices = np.pad(np.stack([demo[0].audio[:45000], demo[4].audio[:45000]], 1), [(0, 6 * RATE), (0, 0)])
    clean, protected, _ = protect(
        tmp_path, voices, RATE, "--method", "adaptive", "--snr", "22", "--steps", "15", *BRIEFLY
    )
    assert decibels(clean, protected) >= 22
    assert not protected[-3 * RATE :].any()
    for pair in zip(clean.T, protected.T, strict=True):
        assert verifier.similarity(*(at_16_khz(channel, RATE) for channel in pair)) < 0.55


def test_a_recording_past_the_limit_is_refused(tmp_path, capsys):
    soundfile.write(tmp_path / "long.wav", np.zeros(1801 * 1000), 1000)
    assert main(["protect", str(tmp_path / "long.wav"), "--out", str(tmp_path / "out")]) == 2
    assert "long.wav: too long" in capsys.readouterr().err


@pytest.mark.slow
def test_a_rerun_keeps_what_is_finished_and_the_record_holds_what_was_in_force(
    tmp_path, clip, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    speech = clip.audio - clip.audio.mean()
    save_clip(Clip("a", speech + 0.2, text=clip.text), Path("in"))
    opened, open_recording = [], protecting.OpenRecording
    monkeypatch.setattr(
        protecting,
        "OpenRecording",
        lambda file, *rest: opened.append(file.name) or open_recording(file, *rest),
    )

    def computed(*options):
        opened.clear()
        assert main(["protect", "in", "--out", "out", "--steps", "1", *BRIEFLY, *options]) == 0
        return opened

    assert computed() == ["a"]
    record = json.loads(Path("out/a.json").read_text())
    assert [segment["budgets"] for segment in record["segments"]] == [[{"snr": 15}]]
    assert 15 <= record["snr"] == pytest.approx(snr(speech + 0.2, read_audio(Path("out/a.wav"))), abs=0.05)
    facts = [record[key] for key in ("steps", "stage1_steps", "encoders", "recognised", "alignment_problems")]
    assert facts == [1, PhonePuRe.load().stage1.steps, ["ge2e", *ZOO], False, []]
    capsys.readouterr()

    write_audio(Path("in/b.wav"), clip.audio)
    write_audio(Path("in/silent.wav"), 0 * clip.audio)
    assert computed("--skip-bad") == ["b"]
    printed = capsys.readouterr().out
    assert re.search(rf"^ a +{record['snr']:.1f} ", printed, re.MULTILINE)
    assert all(note in printed for note in ("1 (b)", "skipped: 1 (silent)", "kept: 1"))

    for name in ("b.wav", "silent.wav"):
        Path("in", name).unlink()
    assert computed() == []
    monkeypatch.setattr(protecting, "package_hashes", lambda: {"edited": "code"})
    assert computed() == ["a"]
    assert computed("--snr", "30") == ["a"]

    Path("out/a.wav").rename("renamed.wav")
    again = ["protect", "renamed.wav", "--out", "twice", "--steps", "1", *BRIEFLY]
    assert main(again) == 2
    assert "renamed.wav: is already protected" in capsys.readouterr().err
    assert main([*again, "--again"]) == 0


def test_an_output_of_release_0_2_1_is_known_by_its_record(tmp_path, clip, capsys):
    write_audio(tmp_path / "old.wav", clip.audio)
    (tmp_path / "old.json").write_text('{"command": "protect"}')
    assert main(["protect", str(tmp_path / "old.wav"), "--out", str(tmp_path / "out")]) == 2
    assert "--again" in capsys.readouterr().err


@pytest.mark.slow
def test_a_wrong_transcript_is_named_and_the_purifier_still_gets_phones(tmp_path, clip, demo, capsys):
    (tmp_path / "in.txt").write_text(demo[4].text)
    *_, record = protect(tmp_path, clip.audio, RATE, "--snr", "20", "--steps", "1", "--impostor", "none")
    assert "do not fit their audio: 1 (in)" in capsys.readouterr().out
    assert record["transcript_problem"]
    assert (record["recognised"], record["alignment_problems"], record["words"]) == (True, [], demo[4].text)
    assert "young man" in record["segments"][0]["words"]
