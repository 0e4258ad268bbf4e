"""PhonePuRe with a part left out. The weights are not retrained for it."""

from collections.abc import Sequence

from torch import Tensor

from robust.corpus import Clip
from robust.defenses.phonepure import PhonePuRe
from robust.defenses.purifier import Wrapper
from robust.noise import Noise


class WithoutStage1(Wrapper):
    purifier: PhonePuRe

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        return self.purifier.stage2(audio, guidance, noise)


class WithoutPhonemes(Wrapper):
    purifier: PhonePuRe

    def guides_and_problems(self, clips: Sequence[Clip]) -> list[tuple[Tensor, str | None]]:
        return [(self.purifier.stage2.lay_out([], clip.samples), None) for clip in clips]

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        return self.purifier(audio, guidance, noise)
