"""The purifiers, by name: NAME[=ARGUMENT][@STAGE1_STEPS[,STAGE2_STEPS]], or several joined by +."""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from robust.catalog import load_encoder
from robust.defenses import transforms
from robust.defenses.baselines.dualpure import DiffSpec, DualPure
from robust.defenses.baselines.waveguard import WaveGuard
from robust.defenses.baselines.wavepurifier import WavePurifier
from robust.defenses.moves import Averaged, Mix, Pool, Quieter, Reversal, Unmasking
from robust.defenses.phonepure import PhonePuRe, WithoutPhonemes, WithoutStage1
from robust.defenses.phonepure.weights import INFORMED, load_stages
from robust.defenses.purifier import Chain, Purifier
from robust.defenses.transforms import LinearPrediction, RandomShift, Transform
from robust.encoders.encoder import Encoder
from robust.encoders.zoo import ZOO
from robust.errors import InputError
from robust.plugins import choose, is_own, label_of, plain, spec_of

NONE = "none"
CUSTOM = "custom"  # the weights of a user's own purifier
Weights = str | PathLike[str]
FROM_PHONEPURE: dict[str, Callable[[PhonePuRe], Purifier]] = {
    "phonepure": lambda whole: whole,
    "audiopure": lambda whole: whole.stage1,
    "stage1": lambda whole: whole.stage1,
    "no-stage1": WithoutStage1,
    "no-stage2": lambda whole: whole.stage1,
    "no-phonemes": WithoutPhonemes,
    "quieter": Quieter,
    "averaged": lambda whole: Averaged(Quieter(whole)),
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
    "shelving": partial(Transform, transforms.shelving, approximate=True),
    "resample": partial(Transform, transforms.through_8_khz),
    "mean": partial(Transform, transforms.moving_mean),
    "median": partial(Transform, transforms.moving_median),
    "lowpass": partial(Transform, partial(transforms.butterworth, edges=4000, kind="lowpass")),
    "bandpass": partial(Transform, partial(transforms.butterworth, edges=(300, 4000), kind="bandpass")),
    "mp3": partial(Transform, partial(transforms.mp3, kilobits=64), differentiable=False),
    "shift": RandomShift,
    "louder": partial(Transform, transforms.to_full_scale),
    "pool": Pool,
}
MIXES = {"channel": "1", "difference": "1-2"}  # with their default arguments
ON_PHONEPURE = (*FROM_PHONEPURE, "reversal", "unmask", "informed")
NAMES = (*ON_PHONEPURE, *WITH_OWN_WEIGHTS, *WITHOUT_WEIGHTS, *MIXES)


class Link(NamedTuple):
    """One purifier's part of a full name."""

    core: str
    stage1_steps: int | None = None
    stage2_steps: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Link":
        match = re.fullmatch(r"(.*?)(?:@([1-9]\d*)?(?:,([1-9]\d*))?)?", text, re.S)
        assert match
        return cls(match[1], *(int(steps) if steps else None for steps in match.groups()[1:]))

    @property
    def name(self) -> str:
        return label_of(self.core)

    @property
    def argument(self) -> str:
        return self.core.partition("=")[2]

    @property
    def is_known(self) -> bool:
        return self.name in NAMES or is_own(self.core)

    @property
    def label(self) -> str:
        return str(self._replace(core=self.name + (self.argument and f"={Path(self.argument).name}")))

    def __str__(self) -> str:
        return self.core + f"@{self.stage1_steps or ''},{self.stage2_steps or ''}".rstrip("@,")


def links_of(text: str) -> list[Link]:
    """A + inside the path of a file or a folder is part of that path."""
    links: list[Link] = []
    for piece in text.split("+"):
        link = Link.parse(piece)
        in_file = links and not links[-1].is_known and link.core.partition("=")[0] not in NAMES
        in_folder = links and links[-1].argument and not link.is_known
        links.append(Link.parse(f"{links.pop()}+{piece}") if in_file or in_folder else link)
    return links


def chained(links: Sequence[Link]) -> str:
    return "+".join(map(str, links))


def purifier_label(text: str) -> str:
    """What tables and folders call it."""
    return "+".join(link.label for link in links_of(text))


def weights_label(labels: Iterable[str]) -> str:
    """Names each set of weights once. A chain's label may already name several."""
    return ", ".join(dict.fromkeys(name for label in labels if label for name in label.split(", ")))


class Purifiers:
    """Loads each purifier once. PhonePuRe's parts and variants share their networks and their aligner."""

    attacked: Sequence[Encoder] = ()
    """Those that the user named. A reversal turns on them, as well as on its own."""

    def __init__(self, weights: Weights = "compact", aligner: str | None = None, **mfa_options: str) -> None:
        self.weights = weights if isinstance(weights, str) else str(Path(weights).absolute())
        self.load = cache(self.build)
        self.phonepure = cache(partial(PhonePuRe.load, aligner=aligner, **mfa_options))

    def weights_of(self, text: str) -> str:
        """What a result says of its purifier's weights. One without any gets the run's."""
        named = []
        for link in links_of(text):
            if is_own(link.core):
                named.append(CUSTOM)
            elif link.name == "informed":
                named.append(link.name)
            elif link.name in (*ON_PHONEPURE, *WITH_OWN_WEIGHTS):
                named.append(link.argument or ("compact" if link.name in WITH_OWN_WEIGHTS else self.weights))
        return weights_label(named) or self.weights

    def build(self, text: str) -> Purifier:
        link, *others = links = links_of(text)
        if others:
            return Chain([self.load(str(link)) for link in links]).eval()
        if (link.stage1_steps or link.stage2_steps) and link.core.partition("=")[0] not in ON_PHONEPURE:
            raise InputError(f"purifier {link.label}: only PhonePuRe and its parts take step counts")
        if is_own(link.core) and link.name in (NONE, "phonepure"):
            raise InputError(f"purifier {link.name}: results would take yours for the built-in; rename it")

        def whole(folder: str | None) -> PhonePuRe:
            return self.phonepure(folder or self.weights).with_steps(link.stage1_steps, link.stage2_steps)

        def informed() -> Purifier:
            purifier = PhonePuRe(*load_stages(INFORMED), self.phonepure(self.weights).aligner)
            return purifier.with_steps(link.stage1_steps, link.stage2_steps)

        def with_attacked(*names: str) -> list[Encoder]:
            own = [load_encoder(name, torch.device("cpu")) for name in names]
            return list({(e.name, e.identity()): e for e in (*own, *self.attacked)}.values())

        built_in: dict[str, Callable[[str | None], Purifier]] = {
            **dict.fromkeys(FROM_PHONEPURE, lambda folder: FROM_PHONEPURE[link.name](whole(folder))),
            "reversal": lambda folder: Reversal(whole(folder), with_attacked("ge2e")),
            "unmask": lambda folder: Unmasking(whole(folder), with_attacked("ge2e", *ZOO)),
            "informed": plain("informed", informed),
            **WITH_OWN_WEIGHTS,
            **{name: plain(name, build) for name, build in WITHOUT_WEIGHTS.items()},
            **dict.fromkeys(MIXES, lambda channels: Mix(link.name, channels or MIXES[link.name])),
        }
        purifier = choose("purifier", link.core, built_in, Purifier)
        if any(parameter.requires_grad for parameter in purifier.parameters()):
            purifier = copy.deepcopy(purifier).requires_grad_(False)  # its owner may go on training it
        return purifier.eval()


def load_purifier(name: str | Purifier, weights: Weights = "compact", aligner: str | None = None) -> Purifier:
    """By its full name. An object of your own comes back frozen."""
    return Purifiers(weights, aligner).load(spec_of(name))
