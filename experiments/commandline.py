"""Parsing a command line, and turning failures into one line."""

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from robust.errors import InputError, RobustVoiceError
from robust.progress import log_to_console


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def dispatch(commands: Sequence[ModuleType], arguments: Sequence[str] | None) -> int:
    """Each command is a module with a docstring, `add_options(parser)` and `run(options)`."""
    parser = Parser(prog="robust-voice", description="Voice protection that adapts to diffusion purifiers.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in commands:
        name = command.__name__.rpartition(".")[2]
        subparser = choices.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.add_options(subparser)
    log_to_console()
    try:
        options = parser.parse_args(arguments)
        options.run(options)
    except (RobustVoiceError, OSError) as error:
        print(f"robust-voice: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("robust-voice: interrupted", file=sys.stderr)
        return 130
    return 0
