"""The long-lived process that holds one adapter's model."""

import subprocess
import sys
import tempfile
import textwrap
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from robust.cloners.external import serving
from robust.cloners.external.processes import describe_exit, environment_for
from robust.errors import RobustVoiceError

MAX_MESSAGE = 400  # characters: a mismatched checkpoint lists every key


def interpreter_for(folder: Path | None) -> str:
    own = folder / ".venv/bin/python" if folder else None
    return str(own) if own and own.exists() else sys.executable


def stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), log, process:  # closes the pipes and waits
        pass


class Child:
    """Ends when nothing refers to it any more, or with this process."""

    def __init__(self, name: str, script: Path, folder: Path | None, device: torch.device) -> None:
        self.name = name
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [interpreter_for(folder), serving.__file__, str(script), device.type, str(folder or "")]
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env=environment_for(device),
            )
        except OSError as error:
            raise RobustVoiceError(f"cloner {name}: cannot run {command[0]} ({error.strerror})") from error
        self.stop = weakref.finalize(self, stop, self.process, self.log)
        loaded, _ = self.ask("load")
        self.weights = [Path(path) for path in loaded["weights"]]
        self.embeds: bool = loaded["embeds"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def ask(self, request: str, *vectors: Tensor, **fields: Any) -> tuple[dict[str, Any], list[Tensor]]:
        """Call the `serving.Server` method named `request`."""
        if not self.stop.alive:
            raise RobustVoiceError(f"cloner {self.name}: its process has ended; load it again")
        assert self.process.stdin and self.process.stdout
        arrays = [vector.detach().float().cpu().numpy() for vector in vectors]
        try:
            serving.send(self.process.stdin, {"request": request, **fields}, *arrays)
            reply, arrays = serving.receive(self.process.stdout)
        except (OSError, ValueError):
            raise RobustVoiceError(f"cloner {self.name}: {self.last_words()}") from None
        except BaseException:
            self.stop()  # or the next request would get this one's reply
            raise
        if "error" in reply:
            error = RobustVoiceError(f"cloner {self.name}: {textwrap.shorten(reply['error'], MAX_MESSAGE)}")
            error.add_note(reply["traceback"])
            raise error
        return reply, [torch.from_numpy(array) for array in arrays]

    def last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)  # its pipes close just before it exits
        self.log.seek(0)
        output = self.log.read()
        self.stop()
        return describe_exit(self.process.returncode, output)


IN_USE: weakref.WeakValueDictionary[tuple[object, ...], Child] = weakref.WeakValueDictionary()


def shared_child(name: str, script: Path, folder: Path | None, device: torch.device) -> Child:
    """A model loads once, even when it is named both as a cloner and as an encoder."""
    child = IN_USE.get((script, folder, device))
    if child is None or not child.stop.alive:
        child = IN_USE[script, folder, device] = Child(name, script, folder, device)
    return child
