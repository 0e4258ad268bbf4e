"""A corpus that is decoded once, into a scratch file, for training to draw from in little memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile

import torch

from robust.corpus import Clip, Entry

SAMPLE_BYTES = 4


class Spool:
    def __init__(self, entries: Sequence[Entry], file: FileIO) -> None:
        self.entries, self.file = entries, file
        self.lengths = torch.tensor([float(entry.samples) for entry in entries])
        self.starts = list(accumulate((SAMPLE_BYTES * entry.samples for entry in entries), initial=0))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Clip:
        entry = self.entries[index]
        self.file.seek(self.starts[index])
        audio = torch.empty(entry.samples)
        self.file.readinto(audio.numpy().data)
        return Clip(entry.name, audio, entry.speaker, entry.text, entry.path)

    def __iter__(self) -> Iterator[Clip]:
        return map(self.__getitem__, range(len(self)))

    def pick(self, count: int) -> list[Clip]:
        """Random clips, in proportion to their length."""
        return [self[index] for index in torch.multinomial(self.lengths, count, replacement=True).tolist()]


@contextmanager
def spooled(entries: Sequence[Entry], folder: Path) -> Iterator[Spool]:
    """The file has no name in `folder`, so even a kill leaves nothing behind."""
    with TemporaryFile(dir=folder, buffering=0) as file:
        try:
            for entry in entries:
                samples = memoryview(entry.load().audio.numpy().tobytes())
                while samples:  # a buffer would raise a full disk's error again as the file closes
                    samples = samples[file.write(samples) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from error
        yield Spool(entries, file)
