"""Finding a part by what a user calls it: NAME, NAME=ARGUMENT, or FILE.py:OBJECT for their own."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from robust.errors import InputError
from robust.files import sha256

Part = TypeVar("Part")


def own_file(spec: str) -> Path | None:
    match = re.fullmatch(r"([^=]+\.py):\w+", spec)
    return Path(match[1]) if match else None


def label_of(spec: str) -> str:
    """What tables and folders call it."""
    return spec.rpartition(":")[2] if own_file(spec) else spec.partition("=")[0]


def source_hash(spec: str) -> str | None:
    return sha256(path) if (path := own_file(spec)) else None


def choose(kind: str, spec: str, built_in: Mapping[str, Callable[[str | None], Part]], base: Any) -> Part:
    """Each of `built_in` is called with the ARGUMENT. A user's class is called with none."""
    if path := own_file(spec):
        if not path.is_file():
            raise InputError(f"{kind} {spec}: no such file")
        found = getattr(imported(path.resolve(), sha256(path)), label_of(spec), None)
        part: Any = found() if isinstance(found, type) and issubclass(found, base) else found
        if not isinstance(part, base):
            raise InputError(f"{kind} {spec}: the file has no {base.__name__} called {label_of(spec)}")
        return part
    name, _, argument = spec.partition("=")
    if name not in built_in:
        raise InputError(f"{kind} {spec}: expected {', '.join(built_in)}, or FILE.py:NAME for your own")
    return built_in[name](argument or None)


def plain(name: str, build: Callable[[], Part]) -> Callable[[str | None], Part]:
    """For a part that takes no ARGUMENT."""

    def checked(argument: str | None) -> Part:
        if argument:
            raise InputError(f"{name}={argument}: {name} takes no argument")
        return build()

    return checked


@cache
def imported(path: Path, content_hash: str) -> ModuleType:
    spec = spec_from_file_location(f"robust_plugin_{content_hash[:12]}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
