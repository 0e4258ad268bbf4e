"""The impostor: fixed suites of moves, each of which purifies a recording, or not, and clones the voice."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust.audio import RATE
from robust.cloners.cloner import Cloner, Content
from robust.cloners.converter import Converter, UnfittedConverter, clones_by_each
from robust.corpus import Clip
from robust.defenses.aligners.aligner import phones_at
from robust.defenses.aligners.sphinx import align, with_fitting_words
from robust.defenses.catalog import NONE, Link, Purifiers, chained, links_of, purifier_label
from robust.defenses.moves import Reversal
from robust.defenses.phonepure.stages import SpectrogramDiffusion, WaveformDiffusion
from robust.defenses.purifier import Chain, Purifier, pooled
from robust.devices import batches, release_freed_memory, shrinking, true_float32
from robust.errors import RobustVoiceError
from robust.noise import Noise, seed_for
from robust.spectra import MEL_HOP

BATCH_SAMPLES = 400_000
POOL_CLIPS = 3
Reached = dict[tuple[bytes, str, str], list[Tensor]]
"""The draws that a chain of purifiers gave, by the digest and name of its input and by the chain."""


class Suite(NamedTuple):
    """Any change to a suite's moves, or to what they do, takes a new version."""

    version: str | None
    purifiers: tuple[str, ...] = ()
    is_standard: bool = False

    def moves(self, channels: int = 1) -> list[str]:
        """The standard suite also starts from each channel, and from the difference of each pair."""
        numbers = range(1, channels + 1) if channels > 1 and self.is_standard else ()
        mixes = [f"channel={number}" for number in numbers]
        mixes += [f"difference={first}-{second}" for first, second in combinations(numbers, 2)]
        mixed = [f"{mix}+{move}".removesuffix(f"+{NONE}") for mix in mixes for move in self.purifiers]
        return [*self.purifiers, *mixed]


PAPER_MOVES = (NONE, "stage1", "phonepure")
STRONGER_MOVES = (
    *("phonepure+pool", "quieter", "quieter+phonepure+pool"),
    *("reversal", "reversal+phonepure", "reversal+quieter+pool"),
    *("informed+pool", "unmask+informed+pool", "unmask+quieter+pool"),
)
SUITES = {
    "standard": Suite("standard-2", (*PAPER_MOVES, *STRONGER_MOVES), is_standard=True),
    "paper": Suite("paper", PAPER_MOVES),
    "none": Suite(None),
}


class Attempt(NamedTuple):
    """`columns` say how it was made. A finished clone may come without its reference."""

    columns: dict[str, Any]
    reference: Tensor | None
    clones: dict[str, Tensor]


def step_counts(purifier: Purifier) -> dict[str, int | None]:
    firsts = [part.steps for part in purifier.modules() if isinstance(part, WaveformDiffusion)]
    seconds = [part.sampler.steps for part in purifier.modules() if isinstance(part, SpectrogramDiffusion)]
    return {"stage1_steps": next(iter(firsts), None), "stage2_steps": next(iter(seconds), None)}


def in_pools(items: Sequence[Any]) -> list[Sequence[Any]]:
    """Even groups that each have POOL_CLIPS or more, if there are that many."""
    count = max(1, len(items) // POOL_CLIPS)
    return [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]


def digest(audio: Tensor) -> bytes:
    return hashlib.sha256(audio.numpy(force=True).tobytes()).digest()


class Impostor:
    """Purifies in float32, with noise that no optimiser has seen. It never has the clean audio."""

    def __init__(
        self,
        suite: Suite,
        purifiers: Purifiers,
        cloners: Sequence[Cloner],
        draws: int,
        device: torch.device,
    ) -> None:
        self.suite, self.purifiers, self.cloners = suite, purifiers, list(cloners)
        self.draws, self.device = draws, device
        names = [cloner.name for cloner in cloners]
        self.base_cloners = dict(zip(names, names, strict=True))
        """For each cloner, the one whose verdict its clones count towards."""
        if suite.is_standard and Converter.name in names:
            self.base_cloners[UnfittedConverter.name] = Converter.name
            self.cloners += [] if UnfittedConverter.name in names else [UnfittedConverter(device)]

    def attempts(
        self, clips: Sequence[Clip], contents: Sequence[Content], moves: Sequence[str], seed: int
    ) -> Iterator[list[Attempt]]:
        """For each clip, one for each move and draw. A speaker's clips among these can be pooled."""
        reached: Reached = {}
        by_move = [self.references(clips, move, seed, reached) for move in moves]
        for clip, content, *own in zip(clips, contents, *by_move, strict=True):
            release_freed_memory()
            tries = [attempt for attempts in own for attempt in attempts]
            # Moves often coincide, as pooling does for a speaker with one clip.
            distinct = {digest(reference.audio): reference for _, reference in tries}
            by_cloner = cloned_by_each(self.cloners, clip, list(distinct.values()), content, seed)
            clones = {
                cloner.name: dict(zip(distinct, its_clones, strict=True))
                for cloner, its_clones in zip(self.cloners, by_cloner, strict=True)
            }
            yield [
                Attempt(columns, voice.audio, {name: clones[name][digest(voice.audio)] for name in clones})
                for columns, voice in tries
            ]

    def references(
        self, clips: Sequence[Clip], move: str, seed: int, reached: Reached
    ) -> list[list[tuple[dict[str, Any], Clip]]]:
        """For each clip and draw, the columns and the cloner's input. Chains share what is `reached`."""
        release_freed_memory()
        whole, links = self.purifiers.load(move), links_of(move)
        sources = whole.gathered(clips)
        guided = [self.purifiers.load(str(link)).guides_and_problems(sources) for link in links]
        draws, problems = [], []
        for source, *guides in zip(sources, *guided, strict=True):
            rows = [source.audio]
            for count, (guidance, _) in enumerate(guides, 1):
                if (key := (digest(source.audio), source.name, chained(links[:count]))) not in reached:
                    reached[key] = self.through_last(links[:count], source, rows, guidance, seed)
                rows = reached[key]
            draws.append(list(map(source.with_audio, rows)))
            problems.append(next((problem for _, problem in guides if problem), None))
        if whole.pools:
            by_draw = map(pooled, zip(*draws, strict=True))
            draws = list(map(list, zip(*by_draw, strict=True)))
        labels = {"purifier": purifier_label(move), "weights": self.purifiers.weights_of(move)}
        columns = labels | step_counts(whole)
        return [
            [({**columns, "draw": draw, "alignment_problem": problem}, row) for draw, row in enumerate(rows)]
            for rows, problem in zip(draws, problems, strict=True)
        ]

    @torch.no_grad()
    @true_float32()
    def through_last(
        self, links: list[Link], clip: Clip, rows: list[Tensor], guidance: Tensor, seed: int
    ) -> list[Tensor]:
        """`rows` are the draws that the earlier links gave. A reversal is dear, so draws share one."""
        chain = Chain([self.purifiers.load(str(link)) for link in links])
        purifier = chain.links[-1].to(self.device)
        count = self.draws if purifier.random and not isinstance(purifier, Reversal) else len(rows)

        def purified(draws: list[int]) -> Tensor:
            *_, noise = chain.noises(Noise.for_scoring(seed, clip.name, draws))
            audio = torch.stack([rows[draw % len(rows)] for draw in draws]).to(self.device)
            return purifier(audio, guidance.to(self.device).expand(len(draws), *guidance.shape), noise).cpu()

        def in_batches(limit: int) -> list[Tensor]:
            return [
                row
                for draws in batches(range(count), lambda _: clip.samples, limit)
                for row in purified(draws)
            ]

        results = shrinking(in_batches, BATCH_SAMPLES, clip.samples)[0]
        if not all(row.isfinite().all() for row in results):
            raise RobustVoiceError(f"{clip}: purifier {links[-1].label} gave samples that are not finite")
        return results


def cloned(
    cloner: Cloner, clip: Clip, references: Sequence[Clip | Tensor], content: Content, seed: int
) -> list[Tensor]:
    return cloned_by_each([cloner], clip, references, content, seed)[0]


@true_float32()
def cloned_by_each(
    cloners: Sequence[Cloner], clip: Clip, references: Sequence[Clip | Tensor], content: Content, seed: int
) -> list[list[Tensor]]:
    """A reference that is only samples says `clip`'s words."""
    voices = [voice if isinstance(voice, Clip) else clip.with_audio(voice) for voice in references]
    clip_seed = seed_for("clone", seed, clip.name) % 2**31

    def size(voice: Clip) -> int:
        return max(voice.samples, len(content.audio))

    def clones_of(batch: list[Clip]) -> Iterator[list[Tensor]]:
        needs_texts = any(cloner.needs_reference_text for cloner in cloners)
        texts = [with_fitting_words(voice).text or "" for voice in batch if needs_texts]
        audio = [voice.audio for voice in batch]
        return clones_by_each(cloners, audio, content._replace(reference_texts=texts), clip_seed)

    def in_batches(limit: int) -> list[list[Tensor]]:
        by_batch = [list(clones_of(batch)) for batch in batches(voices, size, limit)]
        return [[clone for batch in own for clone in batch] for own in zip(*by_batch, strict=True)]

    by_cloner = shrinking(in_batches, BATCH_SAMPLES, max(map(size, voices)))[0]
    for cloner, clones in zip(cloners, by_cloner, strict=True):
        if len(clones) != len(references) or not all(c.ndim == 1 and c.isfinite().all() for c in clones):
            raise RobustVoiceError(
                f"{clip}: cloner {cloner.name} did not give one finite clone for each reference"
            )
    return by_cloner


def content_of(clip: Clip) -> Content:
    words = with_fitting_words(clip).text or ""
    seconds = torch.arange(clip.samples // MEL_HOP + 1) * MEL_HOP / RATE
    return Content(clip.name, clip.audio, words, phones_at(align(clip.audio, words).phones, seconds))
