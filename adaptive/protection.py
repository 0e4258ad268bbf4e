"""Protecting clips against a purifier."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from robust.adaptive.bpda import BPDA
from robust.adaptive.eot import ExpectedLoss, Subject
from robust.adaptive.settings import Settings
from robust.attacks.descent import descend
from robust.attacks.methods import METHODS
from robust.audio import check_audio
from robust.batching import batch_samples, batches
from robust.corpus import Clip, demo_clips
from robust.defenses.acceleration import accelerated
from robust.defenses.purifier import Purifier
from robust.devices import in_fast_precision
from robust.encoders.silence import EarlierSilences
from robust.errors import InputError
from robust.progress import Advance, ignore
from robust.strangers import Strangers
from robust.verifier import Verifier


class Protector:
    """Optimises against one purifier and the verifier's encoder."""

    def __init__(
        self, purifier: Purifier, device: str | torch.device | None = None, precision: str = "mixed"
    ) -> None:
        self.verifier = Verifier(device)
        self.device, self.fast = self.verifier.device, precision != "float32"
        self.purifier = accelerated(purifier, self.device, precision)
        # BPDA takes no gradient through the purifier, so nothing in it needs sparing.
        self.bpda = BPDA(
            accelerated(purifier, self.device, "bfloat16") if precision == "mixed" else self.purifier
        )
        self.encoder = (
            in_fast_precision(self.verifier.encoder, self.device) if self.fast else self.verifier.encoder
        )

    def choose_decoys(self, clips: Sequence[Clip], pool: Sequence[Clip] | None = None) -> list[Clip]:
        """For each clip, the least similar stranger in `pool`, or among the clips and the demo speech."""
        strangers = Strangers(pool or [*clips, *demo_clips()], self.verifier)
        return [strangers.decoy(clip) for clip in clips]

    def protect(
        self, clips: Sequence[Clip], settings: Settings, decoys: Sequence[Clip] | None = None
    ) -> list[Clip]:
        """The protected clips. `decoys` has one for each, and is chosen if a targeted method lacks it."""
        return list(self.each_protected(clips, settings, decoys, ignore))

    def each_protected(
        self, clips: Sequence[Clip], settings: Settings, decoys: Sequence[Clip] | None, advance: Advance
    ) -> Iterator[Clip]:
        """Yields clips as they finish, and tells `advance` the samples done at each step."""
        for clip in clips:
            check_audio(clip.audio, clip)
            if clip.audio.abs().max() > 1:
                raise InputError(f"{clip}: has samples outside [-1, 1]")
        aims: Sequence[Clip | None] = [None] * len(clips)
        if settings.needs_decoy:
            aims = decoys or self.choose_decoys(clips)
        guides = self.purifier.guides(clips) if settings.draws else [torch.empty(0)] * len(clips)
        for group in batches(range(len(clips)), lambda i: len(clips[i].audio), self.batch_samples(settings)):
            subjects = [self.subject(clips[i], guides[i], aims[i]) for i in group]
            yield from self.protect_together([clips[i] for i in group], subjects, settings, advance)

    def protect_together(
        self, clips: Sequence[Clip], subjects: Sequence[Subject], settings: Settings, advance: Advance
    ) -> list[Clip]:
        objective = self.objective(settings)

        def gradients(audio: list[Tensor], step: int) -> list[Tensor]:
            found = objective.gradients(subjects, audio, step)
            advance(sum(map(len, audio)))
            return found

        rule = METHODS[settings.method].rule
        audio = descend(clips, gradients, rule, settings.eps, settings.step_count, settings.seed, self.device)
        return list(map(Clip.with_audio, clips, audio))

    def objective(self, settings: Settings) -> ExpectedLoss:
        method = METHODS[settings.method]
        return ExpectedLoss(
            encoder=self.encoder,
            loss=method.loss,
            purifier=self.bpda if settings.gradient == "bpda" else self.purifier,
            draws=settings.draws,
            unpurified_weight=method.unpurified_weight if settings.draws else 1,
            seed=settings.seed,
            batch_samples=self.batch_samples(settings),
            earlier_silences=EarlierSilences() if self.fast and self.device.type == "cuda" else None,
        )

    def batch_samples(self, settings: Settings) -> int:
        return batch_samples(self.device, self.purifier.bytes_per_sample if settings.draws else 0)

    @torch.no_grad()
    def subject(self, clip: Clip, guidance: Tensor, decoy: Clip | None = None) -> Subject:
        def embedding(of: Clip) -> Tensor:
            return self.verifier.encoder([of.audio.to(self.device)])[0]

        return Subject(
            clip.name, guidance.to(self.device), embedding(clip), embedding(decoy) if decoy else None
        )
