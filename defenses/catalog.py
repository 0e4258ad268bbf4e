"""The purifiers, by name: [HANDLING+]NAME[=FOLDER][@STAGE1_STEPS[,STAGE2_STEPS]]."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from robust.defenses import transforms
from robust.defenses.ablations import WithoutPhonemes, WithoutStage1
from robust.defenses.dualpure import DiffSpec, DualPure
from robust.defenses.mel_inversion import WaveGuard
from robust.defenses.phonepure import PhonePuRe
from robust.defenses.purifier import Purifier, Wrapper
from robust.defenses.transforms import LinearPrediction, RandomShift, Transform
from robust.defenses.wavepurifier import WavePurifier
from robust.errors import InputError
from robust.noise import Noise
from robust.plugins import choose, label_of, plain

NONE = "none"
FROM_PHONEPURE: dict[str, Callable[[PhonePuRe], Purifier]] = {
    "phonepure": lambda whole: whole,
    "audiopure": lambda whole: whole.stage1,
    "stage1": lambda whole: whole.stage1,
    "no-stage1": WithoutStage1,
    "no-stage2": lambda whole: whole.stage1,
    "no-phonemes": WithoutPhonemes,
}
WITH_OWN_WEIGHTS: dict[str, Callable[[str | None], Purifier]] = {
    "wavepurifier": WavePurifier.load,
    "dualpure": DualPure.load,
    "diffspec": DiffSpec.load,
}
WITHOUT_WEIGHTS: dict[str, Callable[[], Purifier]] = {
    NONE: partial(Transform, Tensor.clone),
    "waveguard": WaveGuard,
    "speakerguard": partial(Transform, partial(transforms.mp3, kilobits=16), differentiable=False),
    "quantise": partial(Transform, transforms.quantise, differentiable=False),
    "lpc": LinearPrediction,
    "shelving": partial(Transform, transforms.shelving),
    "resample": partial(Transform, transforms.through_8_khz),
    "mean": partial(Transform, transforms.moving_mean),
    "median": partial(Transform, transforms.moving_median),
    "lowpass": partial(Transform, partial(transforms.butterworth, edges=4000, kind="lowpass")),
    "bandpass": partial(Transform, partial(transforms.butterworth, edges=(300, 4000), kind="bandpass")),
}
HANDLINGS: dict[str, Callable[[], Purifier]] = {
    "mp3": partial(Transform, partial(transforms.mp3, kilobits=64), differentiable=False),
    "shift": RandomShift,
    "louder": partial(Transform, transforms.to_full_scale),
}


class Spec(NamedTuple):
    handling: str
    core: str
    stage1_steps: int | None = None
    stage2_steps: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Spec":
        match = re.fullmatch(
            rf"(?:({'|'.join(HANDLINGS)})\+)?(.*?)(?:@([1-9]\d*)?(?:,([1-9]\d*))?)?", text, re.S
        )
        assert match
        return cls(match[1] or "", match[2], *(int(steps) if steps else None for steps in match.groups()[2:]))

    @property
    def name(self) -> str:
        return label_of(self.core)

    @property
    def folder(self) -> str:
        return self.core.partition("=")[2]

    @property
    def label(self) -> str:
        """What tables and folders call it."""
        return str(self._replace(core=f"{self.name}={Path(self.folder).name}" if self.folder else self.name))

    def __str__(self) -> str:
        steps = f"@{self.stage1_steps or ''},{self.stage2_steps or ''}".rstrip("@,")
        return f"{self.handling}+{self.core}{steps}".removeprefix("+")


class Handled(Wrapper):
    """A purifier, after what a recording may go through on its way to an impostor."""

    def __init__(self, handling: Purifier, purifier: Purifier) -> None:
        super().__init__(purifier)
        self.handling = handling
        self.random |= handling.random
        self.differentiable &= handling.differentiable

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        return self.purifier(self.handling(audio, guidance, noise), guidance, noise)


class Purifiers:
    """Loads each purifier once. PhonePuRe's parts and variants share their networks and their aligner."""

    def __init__(self, weights: str = "compact", aligner: str | None = None, **mfa_options: str) -> None:
        self.weights, self.load = weights, cache(self.build)
        self.phonepure = cache(partial(PhonePuRe.load, aligner=aligner, **mfa_options))

    def weights_of(self, text: str) -> str:
        spec = Spec.parse(text)
        return spec.folder or ("compact" if spec.name in WITH_OWN_WEIGHTS else self.weights)

    def build(self, text: str) -> Purifier:
        spec = Spec.parse(text)
        if (spec.stage1_steps or spec.stage2_steps) and spec.name not in FROM_PHONEPURE:
            raise InputError(f"purifier {text}: only PhonePuRe and its parts take step counts")

        def part_of_phonepure(folder: str | None) -> Purifier:
            whole = self.phonepure(folder or self.weights).with_steps(spec.stage1_steps, spec.stage2_steps)
            return FROM_PHONEPURE[spec.name](whole)

        built_in: dict[str, Callable[[str | None], Purifier]] = {
            **dict.fromkeys(FROM_PHONEPURE, part_of_phonepure),
            **WITH_OWN_WEIGHTS,
            **{name: plain(name, build) for name, build in WITHOUT_WEIGHTS.items()},
        }
        purifier = choose("purifier", spec.core, built_in, Purifier).requires_grad_(False).eval()
        return Handled(HANDLINGS[spec.handling](), purifier) if spec.handling else purifier


def load_purifier(name: str, weights: str = "compact", aligner: str | None = None) -> Purifier:
    return Purifiers(weights, aligner).load(name)
