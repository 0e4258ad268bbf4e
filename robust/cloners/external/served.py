"""A cloner whose model stays loaded in a child process."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from robust.cloners.external.child import shared_child
from robust.cloners.external.file_cloner import FileCloner, fingerprint
from robust.cloners.external.served_encoder import ServedEncoder
from robust.encoders.encoder import Encoder
from robust.errors import InputError, RobustVoiceError


class ServedCloner(FileCloner):
    def __init__(
        self, name: str, script: Path, folder: Path | None, device: torch.device, advice: str
    ) -> None:
        """`advice` says what to do if the model does not load."""
        self.name, self.script = name, script
        try:
            self.child = shared_child(name, script, folder, device)
        except RobustVoiceError as error:
            raise InputError(f"{str(error).rstrip('.')}; {advice}") from error

    def write_clone(self, **fields: Any) -> None:
        self.child.ask("clone", **fields)

    def encoder(self) -> Encoder:
        return ServedEncoder(self.child, lambda: self.identity()) if self.child.embeds else super().encoder()

    @cached_property
    def digest(self) -> str:
        try:
            return fingerprint([self.script, *self.child.weights])
        except OSError as error:
            raise InputError(
                f"cloner {self.name}: cannot read {error.filename} ({error.strerror})"
            ) from error

    def identity(self) -> str:
        return f"{self.name} {self.digest}"


class GE2ECloner(ServedCloner):
    def encoder(self) -> Encoder:
        from robust.encoders.ge2e import GE2E

        return GE2E()


class CAMPPlusCloner(ServedCloner):
    def encoder(self) -> Encoder:
        from robust.encoders.campplus import CAMPPlus

        return CAMPPlus(str(next(path for path in self.child.weights if "campplus" in path.name)))
