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
from robust.defenses.purifier import Purifier
from robust.devices import in_fast_precision
from robust.errors import InputError
from robust.progress import Advance, ignore
from robust.strangers import Strangers
from robust.verifier import Verifier


class Protector:
    """Optimises against one purifier and the verifier's encoder, in bfloat16 where that is `fast`."""

    def __init__(
        self, purifier: Purifier, device: str | torch.device | None = None, fast: bool = True
    ) -> None:
        self.verifier = Verifier(device)
        self.device = self.verifier.device
        self.purifier = in_fast_precision(purifier, self.device) if fast else purifier.to(self.device)
        self.encoder = (
            in_fast_precision(self.verifier.encoder, self.device) if fast else self.verifier.encoder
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
        pairs = zip(clips, aims, strict=True)
        for group in batches(pairs, lambda pair: len(pair[0].audio), batch_samples(self.device)):
            yield from self.protect_together(group, settings, advance)

    def protect_together(
        self, pairs: Sequence[tuple[Clip, Clip | None]], settings: Settings, advance: Advance
    ) -> list[Clip]:
        clips, objective = [clip for clip, _ in pairs], self.objective(settings)
        subjects = [self.subject(clip, decoy, guided=settings.draws > 0) for clip, decoy in pairs]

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
            purifier=BPDA(self.purifier) if settings.gradient == "bpda" else self.purifier,
            draws=settings.draws,
            unpurified_weight=method.unpurified_weight if settings.draws else 1,
            seed=settings.seed,
            batch_samples=batch_samples(self.device),
        )

    @torch.no_grad()
    def subject(self, clip: Clip, decoy: Clip | None = None, guided: bool = True) -> Subject:
        def embedding(of: Clip) -> Tensor:
            return self.verifier.encoder([of.audio.to(self.device)])[0]

        guidance = self.purifier.guide(clip) if guided else torch.empty(0)
        return Subject(
            clip.name, guidance.to(self.device), embedding(clip), embedding(decoy) if decoy else None
        )
