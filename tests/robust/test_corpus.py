import shutil

import pytest

from robust.corpus import load_clips, speaker_of
from robust.errors import InputError


def place(clip, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(clip.path, path)


@pytest.mark.parametrize(
    ("name", "speaker"),
    [
        ("84/121/84-121-0001", "84"),
        ("test/84/121/84-121-0001", "84"),
        ("84-121-0001", "84"),
        ("ann/x/1", "ann"),
        ("ann/2026-01-02", "ann"),
        ("solo", "solo"),
    ],
)
def test_speaker_comes_from_the_layout(name, speaker):
    assert speaker_of(name) == speaker


def test_transcripts_are_found_as_people_save_them(tmp_path, clip):
    for name in ("a.v2.flac", "b.FLAC", "1-2-3.flac", "none.flac", ".hidden.flac"):
        place(clip, tmp_path / name)
    (tmp_path / "a.v2.txt").write_bytes("\ufeffOne,\r\ntwo.\r\n".encode())
    (tmp_path / "b.lab").write_text("three")
    (tmp_path / "1-2.trans.txt").write_bytes(b"1-2-30 NO\r\n\r\n1-2-3 FOUR FIVE\r\n")
    texts = {found.name: found.text for found in load_clips(tmp_path)}
    assert texts == {"a.v2": "One, two.", "b": "three", "1-2-3": "FOUR FIVE", "none": None}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_transcript_in_another_encoding_is_named(tmp_path, clip, encoding):
    place(clip, tmp_path / "a.flac")
    (tmp_path / "a.txt").write_text("wörds" if encoding == "cp1252" else "words", encoding)
    with pytest.raises(InputError, match=r"a.txt: not UTF-8"):
        load_clips(tmp_path)


def test_audio_that_cannot_be_decoded_is_not_passed_over(tmp_path, clip):
    place(clip, tmp_path / "a.flac")
    (tmp_path / "memo.m4a").write_bytes(b"\0\0\0 ftypM4A ")
    with pytest.raises(InputError, match=r"memo.m4a: not readable as audio"):
        load_clips(tmp_path)


def test_two_inputs_never_share_an_output(tmp_path, clip):
    place(clip, tmp_path / "a.flac")
    place(clip, tmp_path / "a.wav")
    with pytest.raises(InputError, match="share its outputs"):
        load_clips(tmp_path)


def test_demo_has_three_speakers_with_words(demo):
    assert len({clip.speaker for clip in demo}) >= 3
    assert all(clip.text for clip in demo)
