import shutil

import pytest

from robust import layouts
from robust.corpus import load_clips, scan
from robust.errors import InputError
from robust.layouts import speaker_of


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
        ("wav48/p225/p225_001", "p225"),
        ("VCTK/wav48_silence_trimmed/s5/s5_002_mic1", "s5"),
        ("ann/p1_2", "ann"),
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


def test_vctk_is_read_from_its_root_or_its_audio_folder(tmp_path, clip):
    place(clip, tmp_path / "wav48/p225/p225_001_mic1.flac")
    (tmp_path / "txt/p225").mkdir(parents=True)
    (tmp_path / "txt/p225/p225_001.txt").write_text("Please call Stella.\n")
    for root in (tmp_path, tmp_path / "wav48"):
        assert [(found.speaker, found.text) for found in scan(root)] == [("p225", "Please call Stella.")]


def test_transcripts_match_whatever_the_case_and_accent_encoding(tmp_path, clip):
    place(clip, tmp_path / "Rene\u0301e 1.WAV")
    (tmp_path / "Ren\u00e9e 1.TXT").write_text("words")
    assert [(found.name, found.text) for found in scan(tmp_path)] == [("Ren\u00e9e 1", "words")]
    place(clip, tmp_path / "ren\u00e9e 1.flac")
    with pytest.raises(InputError, match="share its outputs"):
        scan(tmp_path)


def test_a_listing_that_contradicts_itself_is_named(tmp_path, clip):
    place(clip, tmp_path / "1-2-3.flac")
    (tmp_path / "1-2.trans.txt").write_text("1-2-3 YES\n1-2-3 NO\n")
    with pytest.raises(InputError, match=r"1-2.trans.txt: gives 1-2-3 two"):
        scan(tmp_path)


def test_a_link_back_up_is_not_followed(tmp_path, clip):
    place(clip, tmp_path / "ann/a.flac")
    (tmp_path / "ann/all").symlink_to(tmp_path)
    assert [found.name for found in scan(tmp_path)] == ["ann/a"]


def test_too_many_files_are_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "MAX_FILES", 2)
    for name in "abc":
        (tmp_path / f"{name}.wav").touch()
    with pytest.raises(InputError, match="over 2 audio files"):
        scan(tmp_path)


def test_a_clip_that_changes_during_a_run_is_named(tmp_path, demo):
    place(demo[0], tmp_path / "a.flac")
    (entry,) = scan(tmp_path)
    place(demo[1], tmp_path / "a.flac")
    with pytest.raises(InputError, match=r"a.flac: changed"):
        entry.load()
