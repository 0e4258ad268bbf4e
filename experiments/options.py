"""Options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from robust.errors import InputError

if TYPE_CHECKING:
    from robust.defenses.phonepure import PhonePuRe

MFA_PARTS = ("model", "dictionary")
GRADIENT_HELP = "none ignores the purifier, bpda runs it forward only, exact differentiates it"
EPS_HELP = "the most that any sample may change, in (0, 1]"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def check_decoys_are_used(decoys: Path | None, targeted: bool) -> None:
    if decoys and not targeted:
        raise InputError(f"--decoys {decoys}: this protection aims at no decoy; add --targeted")


def add_files(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="IN", help="an audio file or a folder of them")
    parser.add_argument("--out", type=Path, required=True, help="a folder, which will mirror IN")


def add_runtime(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="for every random choice (default: 0)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda where there is one)")


def add_aligner(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--aligner",
        help="pocketsphinx (the default for compact), mfa (the default for paper), or a folder of TextGrids",
    )
    for part in MFA_PARTS:
        parser.add_argument(f"--mfa-{part}", help="a file or a name (default: english_us_arpa)")


def mfa_options(options: Namespace) -> dict[str, str]:
    return {part: value for part in MFA_PARTS if (value := getattr(options, f"mfa_{part}"))}


def add_purifier(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", default="compact", help="compact (the default), paper, or a folder")
    add_aligner(parser)


def load_purifier(options: Namespace) -> "PhonePuRe":
    from robust.defenses.phonepure import PhonePuRe

    return PhonePuRe.load(options.weights, options.aligner, **mfa_options(options))


def add_method(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision", default="mixed", help="of gradients: mixed (the default), bfloat16 or float32"
    )
    parser.add_argument(
        "--method", default="adaptive", help="adaptive (the default), or attackvc: the paper's recipe"
    )
    parser.add_argument("--steps", type=count, help="gradient steps (default: 40, and 150 for attackvc)")
    parser.add_argument(
        "--targeted", action=BooleanOptionalAction, help="aim at a decoy's voice (default: only for attackvc)"
    )
    parser.add_argument(
        "--decoys", type=Path, help="clips to pick decoys from (default: the inputs and the demo speech)"
    )
