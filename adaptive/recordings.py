"""Protecting a real recording: at its own rate, in all its channels, and at any length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, combinations, islice, pairwise
from math import log10
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.adaptive.eot import Context
from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.attacks.budget import ROUNDING, Budget, allowed_range
from robust.attacks.descent import Measured
from robust.audio import RATE, check_audio, read_channels, resampled
from robust.corpus import Clip
from robust.defenses.aligners.sphinx import with_words
from robust.errors import InputError
from robust.progress import Advance, ignore
from robust.spectra import band_limited

MAX_RECORDING_SECONDS = 1800
MAX_SAMPLES = 180_000_000  # over all channels: half an hour of 48 kHz stereo
FAINT = 2**-15  # one step of 16-bit audio: rounding and dither stay under it
PAIRED = 7  # channels further apart are not subtracted, so that the work grows linearly with many
SAME_MIX = 0.9985  # a cosine at which one mix lies within 25 dB of the other
FRAME = RATE // 20
STEADY = 1.5  # the loudest frame of hiss or hum over its median; speech is far above
SAME_RHYTHM = 0.8  # the correlation of two mixes' levels over time

USUAL_LEVEL = 0.055  # of the speech that the published budgets were set on
LEAST_LEVEL = 0.02  # an impostor may turn up anything quieter
DROWNED_LEVEL = 0.01  # a purifier's noise drowns anything quieter, so no impostor uses it as saved
LAST_STEPS = 3  # with each mixer
DRIFT = 1.03  # the means of single seconds also hold a little real sound
UPSAMPLING_ROUNDS = 8

SEGMENT = 4 * RATE  # so that any five seconds hold most of one
FADE = RATE // 20
HELD = 0.52  # on GE2E's scale: a clone of an excerpt comes up to 0.15 nearer than the optimiser sees


class Recording:
    """`channels` are (frames, channels). Errors call it by `name`."""

    def __init__(self, channels: Tensor, rate: int, name: object) -> None:
        self.channels, self.rate, self.name = channels, rate, name

    @classmethod
    def read(cls, path: Path) -> "Recording":
        return cls(*read_channels(path, MAX_RECORDING_SECONDS, MAX_SAMPLES), path)

    def at_16_khz(self) -> Tensor:
        """(channels, samples) as they stand now. A DC offset would ring in the resampler, so skips it."""
        rows = torch.stack([resampled(row - row.mean(), self.rate, RATE) for row in self.channels.T])
        check_audio(
            max(rows, key=lambda row: float(row.std())).clamp(-1, 1), self.name, MAX_RECORDING_SECONDS
        )
        return rows.add_(self.channels.mean(0)[:, None])


def named_mixes(count: int) -> Iterator[tuple[str, Tensor]]:
    """Each channel, their sum and their differences, as weights that keep a mix within full scale."""
    alone = torch.eye(count)
    names = {1: [""], 2: ["left", "right"]}.get(count) or [f"channel {n + 1}" for n in range(count)]
    yield from zip(names, alone, strict=True)
    yield "sum", alone.mean(0)
    for first, second in combinations(range(count), 2):
        if second - first <= PAIRED:
            name = "difference" if count == 2 else f"{names[first]} minus {second + 1}"
            yield name, (alone[first] - alone[second]) / 2


class Layout:
    """How sound lies in (channels, samples).

    A *track* is a channel that is neither silent nor a scaled copy of a louder one. `tracks` number them,
    and `gains`, (channels, tracks), rebuild every channel from them.
    """

    def __init__(self, channels: Tensor) -> None:
        blocks = (block.double() - block.mean(1, keepdim=True) for block in channels.split(60 * RATE, 1))
        self.covariance = torch.stack([block @ block.T for block in blocks]).sum(0) / channels.shape[1]
        self.tracks: list[int] = []
        powers, gains = self.covariance.diagonal(), torch.zeros(len(channels), len(channels))
        for channel in powers.argsort(descending=True, stable=True).tolist():
            if powers[channel] < FAINT**2:
                continue
            shared = self.covariance[channel]
            originals = (t for t in self.tracks if powers[channel] - shared[t] ** 2 / powers[t] < FAINT**2)
            if (track := next(originals, channel)) == channel:
                self.tracks.append(channel)
            gains[channel, track] = shared[track] / powers[track]
        self.gains = gains[:, self.tracks]

    def level(self, weights: Tensor) -> float:
        return float((weights.double() @ self.covariance @ weights.double()).clamp_min(0).sqrt())

    def copies(self, by_level: bool) -> dict[str, list[Tensor]]:
        """For each distinct mix with sound, its weights and then those of its ever quieter scaled copies.

        `by_level` also counts as a copy a mix that only adds a far quieter track.
        """
        every = {name: w for name, w in named_mixes(len(self.gains)) if self.level(w) >= FAINT}
        scale = self.covariance.diagonal()[self.tracks].sqrt().float() if by_level else 1
        directions = {name: F.normalize(w @ self.gains * scale, dim=0) for name, w in every.items()}
        groups: dict[str, list[Tensor]] = {}
        for name in sorted(every, key=lambda name: -self.level(every[name])):
            if directions[name].any():
                alike = (first for first in groups if abs(directions[first] @ directions[name]) > SAME_MIX)
                groups.setdefault(next(alike, name), []).append(every[name])
        return {name: groups[name] for name in every if name in groups}

    def mixes(self, by_level: bool = False) -> dict[str, Tensor]:
        """The weights of each mix that is neither silent nor a copy of a louder one."""
        return {name: copies[0] for name, copies in self.copies(by_level).items()}

    def fullest(self) -> Tensor:
        """The weights of the mix that holds most of what is said: as a rule the sum, unless it cancels."""
        return max(self.mixes().values(), key=lambda weights: self.level(weights.sign()))


def frame_levels(audio: Tensor) -> Tensor:
    return audio.unfold(0, FRAME, FRAME).std(1)


def is_steady(audio: Tensor) -> bool:
    """Whether it is silence, hiss or hum, which holds no voice."""
    levels = frame_levels(audio)
    return float(levels.max()) <= max(STEADY * float(levels.median()), FAINT)


def says_the_same(first: Tensor, second: Tensor) -> bool:
    """Two microphones on one speaker rise and fall together, whatever their delay, polarity or colour."""
    return bool(torch.stack([frame_levels(first), frame_levels(second)]).corrcoef()[0, 1] > SAME_RHYTHM)


class Mixer(NamedTuple):
    """One way to take mixes from tracks: (mixes, tracks) weights, and (mixes, 1) DC offsets."""

    weights: Tensor
    offsets: Tensor
    least_level: float

    def mixed(self, tracks: Tensor) -> tuple[Tensor, Tensor]:
        """The mixes, with the faint ones turned up, and the weights that take their gradients back.

        A gradient grows as its mix gets fainter. Unless that is undone, a faint difference drowns the rest.
        """
        levels = (self.weights @ tracks).std(1, keepdim=True).clamp_min(1e-7)
        weights = self.weights * (self.least_level / levels).clamp_min(1)
        return (weights @ tracks + self.offsets).clamp(-1, 1), weights * levels / levels.max()


@dataclass(eq=False)
class Mixture:
    """Tracks that are perturbed together, each within its own budget, to protect all their mixes."""

    tracks: list[Clip]
    mixes: list[Clip]
    mixers: tuple[Mixer, Mixer]
    """The steps take turns: as saved, and without offsets at the level of each mix's quietest copy."""
    gains: Tensor
    """(channels, tracks)"""


class Perturbed(NamedTuple):
    """What to add to a mixture's channels, and how like its owner each mix was in the last steps."""

    added: Tensor
    similarities: Tensor


def to_usual_level(audio: Tensor) -> float:
    return 1 / max(float(audio.std()) / USUAL_LEVEL, float(audio.abs().max()), FAINT)


def mix_of(part: Clip, audio: Tensor) -> Clip:
    """A mix of the part's channels, with the part's words if they are what it says."""
    worded = with_words(part) if says_the_same(part.audio, audio) else replace(part, text=None)
    return worded.with_audio(audio)


def channels_of(part: Clip) -> Tensor:
    return part.audio[None] if part.channels is None else part.channels


def mixtures(part: Clip, budget: Budget | None) -> list[Mixture]:
    """One for the part, or one for each track if no mix joins them. A silent part has none.

    With no `budget`, the tracks are brought to the usual level, which the method's own is meant for.
    """
    channels = channels_of(part)
    layout, offsets = Layout(channels), channels.mean(1, keepdim=True)
    # Under eps, a quiet track's perturbation is as large as a loud one's, and counts in their sum.
    if not (copies := list(layout.copies(by_level=not budget or budget.kind != "eps").values())):
        return []
    tracks = (channels - offsets)[layout.tracks]
    scales = torch.tensor([1.0 if budget else to_usual_level(track) for track in tracks])
    tracks, gains = (scales[:, None] * tracks).clamp(-1, 1), layout.gains / scales
    loudest = scales.min() * torch.stack([group[0] for group in copies])
    drops = torch.tensor([[layout.level(group[-1]) / layout.level(group[0])] for group in copies])
    weights, offsets = loudest @ gains, loudest @ offsets

    def mixture(rows: list[int], columns: list[int]) -> Mixture:
        saved = Mixer(weights[rows][:, columns], offsets[rows], DROWNED_LEVEL)
        quietest = Mixer(drops[rows] * saved.weights, 0 * saved.offsets, LEAST_LEVEL)
        return Mixture(
            [Clip(keyed(part, index), tracks[index], path=part.path) for index in columns],
            [with_words(mix_of(part, audio)) for audio in saved.mixed(tracks[columns])[0]],
            (saved, quietest),
            gains[:, columns],
        )

    if weights.count_nonzero(1).max() > 1:
        return [mixture(list(range(len(weights))), list(range(len(tracks))))]
    return [mixture([row], [column]) for row, column in weights.nonzero().tolist()]


def keyed(part: Clip, index: int) -> str:
    """A name keys noise, and each track and mix needs its own."""
    return f"{part.name} {index}" if index else part.name


class Segments(NamedTuple):
    """Some segments of a recording, which is to be saved at `rate`."""

    clips: list[Clip]
    settings: Settings
    decoy: Clip | None
    rate: int
    has_others: bool = False
    """Whether the recording has more than one segment."""


class Change(NamedTuple):
    """What to add to a segment's channels, and what it was protected under. Silence has no budget."""

    added: Tensor
    budgets: list[Budget | None]
    words: str
    alignment_problems: list[str]


Guides = Mapping[Mixture, Sequence[tuple[Tensor, str | None]]]
"""The guidance of each mix, and why it is poor if so."""


def attempts_for(settings: Settings) -> list[Settings]:
    """With no budget, a method searches its SNRs, or else keeps its own budget."""
    if (method := settings.recipe).shared_by:
        raise InputError(
            f"method {method.name}: shares a perturbation, but each segment and channel of a recording is "
            "protected apart; use Protector.protect or Protector.fit on clips, or a sweep"
        )
    searched = () if settings.given_budgets else method.searched_snrs
    return [replace(settings, snr=snr) for snr in searched] or [settings]


def protect_segments(protector: Protector, segments: Segments, advance: Advance) -> list[Change]:
    settings = segments.settings
    if segments.has_others and (method := settings.recipe.for_segments()) is not settings.recipe:
        settings = replace(settings, method=method)
    first, *_ = attempts = attempts_for(settings)
    # Only the user knows how a kind of their own scales with the level.
    fixed = first.budget if first.given_budgets or first.budget.allowance else None
    by_segment = [mixtures(clip, fixed) for clip in segments.clips]
    left = list(chain(*by_segment))
    mixes = [mix for mixture in left for mix in mixture.mixes]
    objective = protector.objective(first, next(iter(mixes), None))
    by_mix, held = iter(objective.guides_and_problems(mixes)), objective.encoders[0].level(HELD)
    guides = {mixture: list(islice(by_mix, len(mixture.mixes))) for mixture in left}
    protected: dict[Mixture, tuple[Tensor, Budget]] = {}
    for attempt in attempts:
        if not left:
            break
        work, left = {mixture: guides[mixture] for mixture in left}, []
        counted = advance if attempt is first else ignore
        results = protect_mixtures(protector, work, segments._replace(settings=attempt), counted)
        for mixture, (added, similarities) in zip(work, results, strict=True):
            protected[mixture] = added, attempt.budget
            # A mix that still sounds like its owner takes its tracks on to the next attempt.
            voiced = torch.tensor([not is_steady(mix.audio) for mix in mixture.mixes])
            if (similarities[voiced] > held).any():
                left.append(mixture)

    def change(clip: Clip, its_mixtures: list[Mixture]) -> Change:
        added = torch.zeros_like(channels_of(clip))
        budgets: list[Budget | None] = [None] * len(added)
        for mixture in its_mixtures:
            perturbation, budget = protected[mixture]
            added += perturbation
            for channel, track in mixture.gains.nonzero().tolist():
                # A method's own eps was spent at the usual level.
                scale = abs(float(mixture.gains[channel, track])) if budget.kind == "eps" and not fixed else 1
                budgets[channel] = replace(budget, amount=scale * budget.amount)
        problems = {problem for mixture in its_mixtures for _, problem in guides[mixture] if problem}
        return Change(added, budgets, (with_words(clip).text or "") if its_mixtures else "", sorted(problems))

    return list(map(change, segments.clips, by_segment))


def protect_mixtures(
    protector: Protector, guides: Guides, segments: Segments, advance: Advance
) -> list[Perturbed]:
    """The loss is taken of the mixes, each with its guidance, and its gradient goes back to the tracks."""
    settings, decoy, rate = segments.settings, segments.decoy, segments.rate
    tracks = [track for mixture in guides for track in mixture.tracks]
    mixes = [replace(mix, name=keyed(mix, i)) for mixture in guides for i, mix in enumerate(mixture.mixes)]
    track_counts, mix_counts = [len(m.tracks) for m in guides], [len(m.mixes) for m in guides]
    objective, device = protector.objective(settings), protector.device
    turns = [
        [Mixer(weights.to(device), offsets.to(device), level) for weights, offsets, level in mixers]
        for mixers in zip(*(mixture.mixers for mixture in guides), strict=True)
    ]

    def mixed(audio: Sequence[Tensor], turn: int) -> tuple[list[Tensor], Sequence[Tensor]]:
        rows, weights = zip(*map(Mixer.mixed, turns[turn], stacks(audio, track_counts)), strict=True)
        return list(chain(*rows)), weights

    def contexts_of(turn: int) -> list[Context]:
        clean, _ = mixed([track.audio.to(device) for track in tracks], turn)
        guided = zip(map(Clip.with_audio, mixes, clean), chain(*guides.values()), strict=True)
        return [protector.context(clip, settings, guidance, decoy) for clip, (guidance, _) in guided]

    contexts, similarities = list(map(contexts_of, range(len(turns)))), dict[int, list[Tensor]]()

    def measure(audio: list[Tensor], step: int) -> Measured:
        rows, weights = mixed(audio, turn := step % len(turns))
        measured = objective.measure(contexts[turn], [band_limited(row, rate) for row in rows], step)
        advance(sum(map(len, rows)))
        similarities.setdefault(turn, []).append(measured.owner_similarity)
        pulled = map(torch.matmul, (matrix.T for matrix in weights), stacks(measured.gradients, mix_counts))
        gradients = [band_limited(row, rate) for row in chain(*pulled)]
        return Measured(gradients, of_worst_mix(measured.loss), of_worst_mix(measured.owner_similarity))

    def of_worst_mix(values: Tensor) -> Tensor:
        parts = zip(values.split(mix_counts), track_counts, strict=True)
        return torch.cat([by_mix.max().expand(count) for by_mix, count in parts])

    protected, _ = protector.descend(tracks, settings, measure)
    changes = [row - track.audio for row, track in zip(protected, tracks, strict=True)]
    added = map(torch.matmul, (mixture.gains for mixture in guides), stacks(changes, track_counts))
    last = [torch.stack(steps[-LAST_STEPS:]).mean(0).cpu() for steps in similarities.values()]
    worst = reduce(torch.maximum, last, -torch.ones(len(mixes)))
    return list(map(Perturbed, added, worst.split(mix_counts)))


def stacks(rows: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
    remaining = iter(rows)
    return [torch.stack(list(islice(remaining, count))) for count in counts]


def spans(samples: int) -> list[slice]:
    """Equal segments, each of which shares a fade with the next."""
    count = max(1, round(samples / SEGMENT))
    edges = [samples * index // count for index in range(count + 1)]
    return [slice(start, min(end + FADE, samples)) for start, end in pairwise(edges)]


def fades(span: slice, samples: int) -> Tensor:
    """Neighbours' weights add up to one, so their blend keeps the budget of each."""
    weights, ramp = torch.ones(span.stop - span.start), (torch.arange(FADE) + 0.5) / FADE
    if span.start:
        weights[:FADE] = ramp
    if span.stop < samples:
        weights[-FADE:] = 1 - ramp
    return weights


def blended(places: Sequence[slice], changes: Sequence[Change], samples: int) -> Tensor:
    total = torch.zeros(len(changes[0].added), samples)
    for span, change in zip(places, changes, strict=True):
        total[:, span] += change.added * fades(span, samples)
    return total


def upsampled(change: Tensor, rate: int, frames: int, limit: float | None) -> Tensor:
    """Resampling overshoots a limit on samples. What clipping loses is put back, which adds hiss."""

    def fitted(signal: Tensor, length: int) -> Tensor:
        return F.pad(signal, (0, length - len(signal)))

    result = fitted(resampled(change, RATE, rate), frames)
    if limit and rate > RATE:
        for _ in range(UPSAMPLING_ROUNDS):
            lost = change - fitted(resampled(result.clamp_(-limit, limit), rate, RATE), len(change))
            result += fitted(resampled(lost, RATE, rate), frames)
    return result


def add(changes: Tensor, recording: Recording, budget: Budget | None) -> float:
    """Add 16 kHz (channels, samples) to the recording in place, each within the budget. Returns the SNR."""
    eps = budget.amount if budget and budget.kind == "eps" else None
    peak = max(1, *(abs(float(end)) for end in recording.channels.aminmax()))
    seconds, signal, noise = max(1, len(recording.channels) // recording.rate), 0.0, 0.0
    for channel, change in zip(recording.channels.T, changes, strict=True):
        blocks = channel.tensor_split(seconds)
        its_signal = signal_energy(blocks)
        signal += its_signal
        if not change.any():
            continue
        parts = upsampled(change, recording.rate, len(channel), eps).tensor_split(seconds)
        scale = 1.0
        if budget and budget.kind == "snr":
            scale = min(
                1, ROUNDING * (its_signal / sum(map(energy, parts)) / 10 ** (budget.amount / 10)) ** 0.5
            )
        for block, part in zip(blocks, parts, strict=True):
            protected = (block + scale * part).clamp(*allowed_range(block, eps or 2 * peak, peak))
            noise += energy(protected - block)
            block.copy_(protected)
    return 10 * log10(signal / noise)


def signal_energy(seconds: Sequence[Tensor]) -> float:
    """Without the DC offset. One that drifts, or changes at a splice, is taken out second by second."""
    offset = torch.stack([second.mean() for second in seconds]).mean()
    about_one = sum(energy(second - offset) for second in seconds)
    about_each = sum(energy(second - second.mean()) for second in seconds)
    return about_each if about_one > DRIFT * about_each else about_one


def energy(samples: Tensor) -> float:
    return float(samples.double().square().sum())
