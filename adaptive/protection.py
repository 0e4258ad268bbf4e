"""Protecting clips against a purifier."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import starmap, zip_longest
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from robust.adaptive.bpda import BPDA
from robust.adaptive.eot import Context, ExpectedLoss, Voice
from robust.adaptive.settings import Settings
from robust.adaptive.surrogate import Surrogate
from robust.arrays import (
    SHORTEST_PADDING,
    Array,
    as_masks,
    as_rows,
    checked_spans,
    in_kind,
    padded_as,
    sounding_span,
)
from robust.attacks.descent import Constraint, Descent, Measured, Objective
from robust.audio import MAX_SECONDS, MIN_SECONDS, RATE, check_audio
from robust.catalog import load_encoder
from robust.corpus import Clip, Origin
from robust.defenses.acceleration import accelerated, check_precision
from robust.defenses.checks import USE_BPDA, check_own_gradient, check_replay
from robust.defenses.phonepure import PhonePuRe
from robust.defenses.purifier import Purifier
from robust.devices import batch_samples, batches, in_fast_precision
from robust.encoders.encoder import Encoder
from robust.encoders.ge2e import speech_indices
from robust.errors import InputError
from robust.progress import Advance, ignore
from robust.strangers import Strangers, demo_decoys
from robust.verifier import Verifier

Decoys = Sequence[Clip] | Array | None
Masks = Sequence[Tensor] | None


class Unpadded(NamedTuple):
    """A clip without its zero padding, and which samples of that may change."""

    whole: Clip
    span: slice
    clip: Clip
    mask: Tensor

    @classmethod
    def of(cls, whole: Clip, mask: Tensor | None = None, limit: float = MAX_SECONDS) -> "Unpadded":
        check_audio(whole.audio, whole, math.inf)
        sounding, shortest = sounding_span(whole.audio, SHORTEST_PADDING), int(MIN_SECONDS * RATE)
        allowed = torch.zeros(whole.samples, dtype=torch.bool)
        allowed[sounding] = True if mask is None else mask[sounding]
        # A word before digital silence keeps enough of that to be a clip.
        start = min(sounding.start, whole.samples - shortest)
        span, clip = slice(start, max(sounding.stop, start + shortest)), whole
        if span != slice(0, whole.samples):
            origin = whole.origin or Origin(whole.name, 0, whole.samples)
            origin = origin._replace(start=origin.start + start)
            clip = replace(whole.with_audio(whole.audio[span]), origin=origin)
        check_audio(clip.audio, whole, limit)
        return cls(whole, span, clip, allowed[span])

    @classmethod
    def to_protect(cls, whole: Clip, mask: Tensor | None = None) -> "Unpadded":
        if (unpadded := cls.of(whole, mask)).clip.audio.abs().max() > 1:
            raise InputError(f"{whole}: has samples outside [-1, 1]")
        return unpadded

    def in_place(self, audio: Tensor) -> Clip:
        return self.whole.with_audio(padded_as(audio.cpu(), self.span, self.whole.audio))


class Prepared(NamedTuple):
    """A clip that is ready to be protected."""

    unpadded: Unpadded
    guidance: Tensor
    decoy: Clip | None


class Protected(NamedTuple):
    """With what the optimiser saw at each step."""

    clip: Clip
    losses: list[float]
    similarities: list[float]
    gradient_norms: list[float]
    """The length of the loss gradient with respect to the audio."""


class SharedPerturbation(NamedTuple):
    """Parameters that were fitted to some clips, and protect any."""

    parameters: Tensor
    settings: Settings
    curves: list[list[float]]
    """Those of `Protected`, each as the mean over the clips of the fit."""

    def apply(self, clip: Clip) -> Protected:
        unpadded, budget, method = Unpadded.to_protect(clip), self.settings.budget, self.settings.recipe
        device = self.parameters.device
        constraint = Constraint([unpadded.clip], budget, device, method.parameters, [unpadded.mask])
        return Protected(unpadded.in_place(*constraint.audio_at([self.parameters])), *self.curves)


class Protector:
    """Optimises against one purifier, and the given encoders or else the method's own.

    The purifier moves to the device. Errors call it by `name`, or else by its class.
    """

    def __init__(
        self,
        purifier: Purifier,
        device: str | torch.device | None = None,
        precision: str = "mixed",
        encoders: Sequence[Encoder | str] = (),
        name: str | None = None,
    ) -> None:
        check_precision(precision)
        self.verifier, self.encoders, self.precision = Verifier(device), encoders, precision
        self.device, self.name = self.verifier.device, name or type(purifier).__name__
        self.purifier = purifier.to(self.device)
        self.differentiated, self.looking_through = cache(self.backward_purifier), cache(self.tuned_purifier)
        self.encoder = cache(self.tuned_encoder)

    def protect(
        self, clips: Any, settings: Settings, decoys: Decoys = None, mask: Any = None, speakers: Any = None
    ) -> Any:
        """The protected clips, or an array of the kind given. Samples whose `mask` is zero do not change.

        `decoys` has one for each clip, and is chosen if a targeted method lacks it. `speakers` labels each
        clip, for a method that is shared by a speaker.
        """

        def protected(clips: Sequence[Clip], mask: Any) -> Iterator[Clip]:
            if speakers is not None:
                check_one_for_each("speakers", speakers, clips)
                clips = [replace(clip, speaker=str(name)) for clip, name in zip(clips, speakers, strict=True)]
            masks = None if mask is None else as_masks(mask, [clip.samples for clip in clips])
            return (outcome.clip for outcome in self.each_protected(clips, settings, decoys, ignore, masks))

        if holds_clips(clips):
            return list(protected(clips, mask))
        (unpadded, spans), rows = as_clips(clips), as_rows(clips)
        if mask is not None:
            mask = list(map(Tensor.__getitem__, as_masks(mask, list(map(len, rows))), spans))
        audio = (clip.audio for clip in protected(unpadded, mask))
        return in_kind(map(padded_as, audio, spans, rows), clips, perturbed=True)

    def each_protected(
        self, clips: Sequence[Clip], settings: Settings, decoys: Decoys, advance: Advance, masks: Masks = None
    ) -> Iterator[Protected]:
        """Yields the clips in their order as they finish, and tells `advance` the samples of each step."""
        prepared, finished = self.prepared(clips, settings, decoys, masks), dict[int, Protected]()
        free = {index: item.unpadded.clip for index, item in enumerate(prepared) if item.unpadded.mask.any()}
        if shared_by := settings.recipe.shared_by:
            groups = iter(by_speaker(free) if shared_by == "speaker" else [list(free)])
        else:
            groups = batches(free, lambda index: free[index].samples, self.objective(settings).batch_samples)
        for index, clip in enumerate(clips):
            if index in free and index not in finished:
                group = next(groups)
                audio, descent = self.protect_together(
                    [prepared[member] for member in group], settings, advance
                )
                for member, row, curves in zip(group, audio, descent.curves().tolist(), strict=True):
                    finished[member] = Protected(prepared[member].unpadded.in_place(row), *curves)
            yield finished.pop(index, Protected(clip, [], [], []))

    def fit(
        self, clips: Sequence[Clip], settings: Settings, decoy: Clip | None = None, advance: Advance = ignore
    ) -> SharedPerturbation:
        """One perturbation for all the clips, whoever speaks in them."""
        if not settings.recipe.shared_by:
            raise InputError(f"method {settings.recipe.name}: has no `shared_by`, so use `protect`")
        if not (holds_clips(clips) and clips):
            raise InputError("fit: expected a list of one clip or more")
        prepared = self.prepared(clips, settings, [decoy] * len(clips) if decoy else None)
        _, descent = self.protect_together(prepared, settings, advance)
        return SharedPerturbation(descent.positions[0], settings, descent.curves().mean(0).tolist())

    def prepared(
        self, clips: Sequence[Clip], settings: Settings, decoys: Decoys, masks: Masks = None
    ) -> list[Prepared]:
        unpadded = list(starmap(Unpadded.to_protect, zip_longest(clips, masks or ())))
        clips = [part.clip for part in unpadded]
        targets = self.decoys_for(clips, settings, decoys)
        guides = self.objective(settings, next(iter(clips), None)).guides_and_problems(clips)
        return list(map(Prepared, unpadded, (guidance for guidance, _ in guides), targets))

    def protect_together(
        self, prepared: Sequence[Prepared], settings: Settings, advance: Advance
    ) -> tuple[list[Tensor], Descent]:
        unpadded, objective = [item.unpadded for item in prepared], self.objective(settings)
        contexts = [
            self.context(item.unpadded.clip, settings, item.guidance, item.decoy) for item in prepared
        ]

        def measure(audio: list[Tensor], step: int) -> Measured:
            measured = objective.measure(contexts, audio, step)
            advance(sum(part.whole.samples for part in unpadded))
            return measured

        return self.descend(
            [part.clip for part in unpadded], settings, measure, [part.mask for part in unpadded]
        )

    def descend(
        self, clips: Sequence[Clip], settings: Settings, measure: Objective, masks: Masks = None
    ) -> tuple[list[Tensor], Descent]:
        """Run the method on the gradients that `measure` gives. Its audio is then held to the budget."""
        method, level = settings.recipe.under(settings.budget), self.encoders_run(settings)[0][0].level
        constraint = Constraint(clips, settings.budget, self.device, method.parameters, masks)
        descent = Descent(constraint, measure, settings.seed, level, shared=bool(method.shared_by))
        return [row.cpu() for row in constraint.held(method.run(descent, settings.step_count))], descent

    def context(self, clip: Clip, settings: Settings, guidance: Tensor, decoy: Clip | None = None) -> Context:
        def voice(of: Clip) -> Voice:
            encoders = [encoder for encoder, _ in self.encoders_run(settings)]
            return Voice.of(of.audio.to(self.device), encoders, settings.recipe.layer)

        voices, speech = (voice(clip), voice(decoy) if decoy else None), speech_indices(clip.audio)
        return Context(clip.name, guidance.to(self.device), *voices, speech.to(self.device))

    def objective(self, settings: Settings, spare: Clip | None = None) -> ExpectedLoss:
        """Refuses a purifier that cannot give the gradient. `spare` is a clip that the check may use."""
        draws, purifier = settings.draws, self.purifier
        if draws:
            purifier = self.looking_through(settings.gradient)
            self.check_purifier(settings.gradient, spare)
        return ExpectedLoss(
            encoders=[fast for _, fast in self.encoders_run(settings)],
            method=settings.recipe,
            purifier=purifier,
            draws=draws if purifier.random else min(draws, 1),
            seed=settings.seed,
            batch_samples=batch_samples(
                self.device,
                purifier.bytes_per_sample if draws else 0,
                settings.gradient not in ("none", "bpda"),
            ),
            fast=self.precision != "float32",
        )

    def backward_purifier(self, gradient: str) -> Purifier:
        """The one whose own gradient is taken."""
        purifier, refusal = self.purifier, f"gradient {gradient}: purifier {self.name}"
        if gradient == "adjoint":
            if not isinstance(purifier, PhonePuRe):
                raise InputError(f"{refusal} is not PhonePuRe alone, so has no stage 1; use bpda or exact")
            return purifier.stage1
        if gradient == "surrogate":
            if (stand_in := purifier.stand_in()) is None:
                raise InputError(f"{refusal} has no cheaper stand-in; use bpda or exact")
            return stand_in
        borrows = any(isinstance(part, BPDA | Surrogate) for part in purifier.modules())
        if not purifier.differentiable or (borrows and not purifier.approximate):
            raise InputError(f"{refusal} has no gradient; {USE_BPDA}")
        return purifier

    def tuned_purifier(self, gradient: str) -> Purifier:
        if gradient in ("exact", "adjoint"):
            return accelerated(self.differentiated(gradient), self.device, self.precision)
        # No gradient goes through the purifier, so nothing in it needs sparing.
        forward = accelerated(self.purifier, self.device, self.precision.replace("mixed", "bfloat16"))
        if gradient == "bpda":
            return BPDA(forward)
        return Surrogate(forward, accelerated(self.differentiated(gradient), self.device, self.precision))

    def check_purifier(self, gradient: str, spare: Clip | None) -> None:
        """Each purifier is checked once in a process."""
        if gradient in ("bpda", "surrogate"):
            check_replay(self.purifier, self.name, self.device, spare)
        if gradient != "bpda":
            name = self.name + {"surrogate": "'s stand-in", "adjoint": "'s stage 1"}.get(gradient, "")
            for check in (check_replay, check_own_gradient):
                check(self.differentiated(gradient), name, self.device, spare)

    def tuned_encoder(self, encoder: Encoder | str) -> tuple[Encoder, Encoder]:
        """In float32, and as gradients are taken through it."""
        encoder = load_encoder(encoder, self.device) if isinstance(encoder, str) else encoder.to(self.device)
        fast = encoder.takes_bfloat16 and self.precision != "float32"
        return encoder, in_fast_precision(encoder, self.device) if fast else encoder

    def attacked(self, settings: Settings) -> list[tuple[Encoder, Encoder]]:
        method = settings.recipe
        return [] if method.loss is None else list(map(self.encoder, self.encoders or method.encoders))

    def encoders_run(self, settings: Settings) -> list[tuple[Encoder, Encoder]]:
        """The encoders that a step runs. GE2E gives the similarities of a method that attacks none."""
        if settings.recipe.loss is not None and not self.attacked(settings):
            raise InputError(f"method {settings.recipe.name}: its loss needs an encoder to attack")
        return self.attacked(settings) or [self.encoder("ge2e")]

    def choose_decoys(self, clips: Sequence[Clip]) -> list[Clip]:
        """For each clip, the least similar stranger in the demo speech."""
        clips, strangers = [Unpadded.of(clip).clip for clip in clips], Strangers(self.verifier, demo_decoys())
        voices = self.verifier.embed(clip.audio for clip in clips)
        return [decoy.load() for decoy in map(strangers.decoy, clips, voices)]

    def decoys_for(self, clips: Sequence[Clip], settings: Settings, decoys: Decoys) -> Iterable[Clip | None]:
        if decoys is None or not len(decoys):
            return self.choose_decoys(clips) if settings.needs_decoy and clips else [None] * len(clips)
        if not settings.needs_decoy:
            raise InputError("decoys: this protection aims at none; leave them out, or give targeted=True")
        check_one_for_each("decoys", decoys, clips)
        if not holds_clips(decoys):
            return as_clips(decoys, "decoys")[0]
        return [Unpadded.of(decoy, limit=math.inf).clip for decoy in decoys]


def check_one_for_each(name: str, values: Any, clips: Sequence[Clip]) -> None:
    if len(values) != len(clips):
        raise InputError(f"{name}: expected one for each of {len(clips)} clips, not {len(values)}")


def by_speaker(clips: dict[int, Clip]) -> Iterable[list[int]]:
    """The keys of each speaker's clips, in the order of their first."""
    speakers = defaultdict(list)
    for index, clip in clips.items():
        if not clip.speaker and len(clips) > 1:
            raise InputError(f"{clip}: needs a speaker to share a perturbation; give `speakers` (in ART, y)")
        speakers[clip.speaker].append(index)
    return speakers.values()


def holds_clips(audio: Any) -> TypeGuard[Sequence[Clip]]:
    if isinstance(audio, Clip):
        raise InputError(f"{audio}: expected a list of clips, not one alone")
    return isinstance(audio, Sequence) and all(isinstance(item, Clip) for item in audio)


def as_clips(x: Any, name: str = "x") -> tuple[list[Clip], list[slice]]:
    """The rows of an array without their padding, and where each lies in its row."""
    rows = [row.detach().cpu() for row in as_rows(x, name)]
    spans = checked_spans(rows, name)
    return [Clip(f"{name}[{i}]", rows[i][span]) for i, span in enumerate(spans)], spans
