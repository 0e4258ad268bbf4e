"""Alignments from Praat TextGrids, such as the Montreal Forced Aligner writes."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from praatio import textgrid

from robust.audio import RATE
from robust.corpus import Clip
from robust.defenses.aligners.aligner import Aligner
from robust.defenses.phones import GAP, Alignment, Phone
from robust.errors import InputError
from robust.files import sha256
from robust.noise import seed_for

LENGTH_TOLERANCE = 0.05


def read_phones(path: Path) -> list[Phone]:
    """The `phones` tier, with a gap wherever it is empty."""
    try:
        grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=False, reportingMode="silence")
    except Exception as error:  # praatio's parser can fail anywhere on another kind of file
        raise InputError(f"{path}: not a readable TextGrid") from error
    if "phones" not in grid.tierNames:
        raise InputError(f"{path}: has no tier named phones")
    phones, reached = [], 0.0
    for start, end, label in grid.getTier("phones").entries:
        if start > reached:
            phones.append(Phone(GAP, reached, start))
        phones.append(Phone(label.strip(), start, end))
        reached = end
    return [*phones, Phone(GAP, reached, grid.maxTimestamp)] if grid.maxTimestamp > reached else phones


class TextGrids(Aligner):
    """A folder with a TextGrid for each clip, at the clip's own relative path or under its unique stem."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = [path for path in sorted(folder.rglob("[!.]*")) if path.suffix.lower() == ".textgrid"]
        if not self.files:
            raise InputError(f"{folder}: holds no TextGrid files")
        self.by_stem: dict[str, list[Path]] = {}
        for path in self.files:
            self.by_stem.setdefault(path.stem, []).append(path)

    def align(self, clips: Sequence[Clip]) -> list[Alignment]:
        return [self.alignment_of(clip) for clip in clips]

    def alignment_of(self, clip: Clip) -> Alignment:
        namesakes = self.by_stem.get(PurePosixPath(clip.name).name, [])
        found = [path for path in namesakes if path.with_suffix("") == self.folder / clip.name] or namesakes
        if len(found) != 1:
            return Alignment(problem=f"{self.folder} has {len(found) or 'no'} TextGrids of that name")
        phones, seconds = read_phones(found[0]), len(clip.audio) / RATE
        if abs(phones[-1].end - seconds) > LENGTH_TOLERANCE:
            return Alignment(
                problem=f"{found[0]} lasts {phones[-1].end:.2f} s, and the audio {seconds:.2f} s"
            )
        return Alignment(phones)

    def identity(self) -> str:
        return f"TextGrids {seed_for([(path.stem, sha256(path)) for path in self.files]):x}"
