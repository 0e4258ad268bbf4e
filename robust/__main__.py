"""The `robust-voice` commands."""

from collections.abc import Sequence

from robust.experiments.commandline import dispatch
from robust.experiments.commands import (
    adaptive,
    benchmark,
    clone,
    evaluate,
    protect,
    purify,
    report,
    speed,
    train,
)


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch([adaptive, benchmark, evaluate, report, protect, purify, clone, train, speed], arguments)


if __name__ == "__main__":
    raise SystemExit(main())
