"""Alignment and recognition with pocketsphinx, whose wheel holds an English model."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from pocketsphinx import Decoder
from torch import Tensor

from robust.audio import to_pcm16
from robust.corpus import Clip
from robust.defenses.aligners.aligner import Aligner
from robust.defenses.aligners.words import guess_pronunciation, words_of
from robust.defenses.phones import LABELS, Alignment, Phone

FRAME_RATE = 100


@cache
def _aligner() -> Decoder:
    # The default beams and best-path search lose half of all perturbed clips.
    return Decoder(lm=None, bestpath=False, beam=1e-100, wbeam=1e-80, pbeam=1e-100, loglevel="FATAL")


@cache
def _recogniser() -> Decoder:
    return Decoder(loglevel="FATAL")


def _decode(decoder: Decoder, pcm: bytes) -> None:
    decoder.start_utt()
    decoder.process_raw(pcm, full_utt=True)
    decoder.end_utt()


_recognised: dict[bytes, str] = {}


def recognise(audio: Tensor) -> str:
    """It is slow, and a run asks about one clip in every cell, so the words are remembered."""
    decoder, pcm = _recogniser(), to_pcm16(audio)
    if (key := hashlib.sha256(pcm).digest()) not in _recognised:
        decoder.reinit_feat()  # or the previous clip's noise estimate carries over
        _decode(decoder, pcm)
        _recognised[key] = decoder.hyp().hypstr if decoder.hyp() else ""
    return _recognised[key]


def with_words(clip: Clip) -> Clip:
    """The clip with its transcript, recognised if it has none."""
    return replace(clip, text=recognise(clip.audio)) if clip.text is None else clip


def align(audio: Tensor, text: str) -> Alignment:
    decoder, words, pcm = _aligner(), words_of(text), to_pcm16(audio)
    if not words:
        return Alignment(problem="it has no words")
    for word in words:
        if decoder.lookup_word(word) is None:
            decoder.add_word(word, guess_pronunciation(word), False)
    decoder.reinit_feat()
    decoder.set_align_text(" ".join(words))
    try:
        _decode(decoder, pcm)
        decoder.set_alignment()
        _decode(decoder, pcm)
    except RuntimeError:
        _aligner.cache_clear()  # a failed pass leaves the decoder inside an utterance
        return Alignment(problem="pocketsphinx could not fit its words to its audio")
    phones = [
        Phone(
            p.name if p.name in LABELS else "sil", p.start / FRAME_RATE, (p.start + p.duration) / FRAME_RATE
        )
        for word in decoder.get_alignment()
        for p in word
    ]
    return Alignment(phones)


class Sphinx(Aligner):
    def align(self, clips: Sequence[Clip]) -> list[Alignment]:
        return [align(clip.audio, with_words(clip).text or "") for clip in clips]

    def identity(self) -> str:
        return "pocketsphinx"
