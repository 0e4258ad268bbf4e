import numpy as np
import pytest
import soundfile
import soxr
import torch

from robust.audio import RATE, read_audio, write_audio
from robust.errors import InputError

TONE = (0.1 * np.sin(np.arange(2 * RATE) / 5)).astype(np.float32)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (TONE[:0], "holds no audio"),
        (TONE[:160], "too short"),
        (np.tile(TONE, 31), "too long"),
        (0 * TONE, "silent"),
        (0 * TONE + 0.3, "silent"),
        (np.append(TONE, np.nan), "non-finite"),
        (np.append(TONE, np.inf), "non-finite"),
        (32768 * TONE, "far outside"),
    ],
)
def test_bad_audio_is_named_with_its_cause(tmp_path, samples, cause):
    soundfile.write(tmp_path / "bad.wav", samples, RATE, "FLOAT")
    with pytest.raises(InputError, match=f"bad.wav: .*{cause}"):
        read_audio(tmp_path / "bad.wav")


@pytest.mark.parametrize("content", [b"", b"not audio at all"])
def test_unreadable_file_is_named(tmp_path, content):
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(InputError, match=r"bad.wav: not readable"):
        read_audio(tmp_path / "bad.wav")


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 44100, 2), ("b é.FLAC", 22050, 1), ("c.mp3", 48000, 2)]
)
def test_other_rates_and_formats_give_the_same_voice(tmp_path, clip, verifier, name, rate, channels):
    samples = soxr.resample(clip.audio.numpy(), RATE, rate)
    soundfile.write(tmp_path / name, np.stack(channels * [samples], 1), rate)
    audio = read_audio(tmp_path / name)
    assert abs(len(audio) - len(clip.audio)) <= 1
    assert verifier.similarity(audio, clip.audio) > 0.98


def test_saving_loses_nothing(tmp_path):
    audio = torch.from_numpy(TONE)
    write_audio(tmp_path / "a.wav", audio)
    assert torch.equal(read_audio(tmp_path / "a.wav"), audio)
    assert [path.name for path in tmp_path.iterdir()] == ["a.wav"]
