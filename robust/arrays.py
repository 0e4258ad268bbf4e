"""Audio as callers have it in arrays: its zero padding, its masks, and results of the same kind."""

from collections.abc import Iterable, Sequence
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robust.audio import check_audio
from robust.errors import InputError

Array = np.ndarray | Tensor | Sequence[np.ndarray | Tensor]
"""(clips, samples), or clips of any lengths in a list or one of ART's object arrays."""
SHORTEST_PADDING = 16  # a recording may begin or end on a few zeros of its own


def plain_array(array: Any) -> np.ndarray:
    """ART leaves numbers of dtype object in rows that happen to be of one length."""
    array = np.asarray(array)
    return np.array(array.tolist()) if array.dtype == object else array


def is_object_array(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind == "O"


def holds_several(audio: Any) -> bool:
    """Whether it is a batch of clips, and not the samples of one."""
    if isinstance(audio, list | tuple):
        return not (audio and isinstance(audio[0], Real))
    return getattr(audio, "ndim", 0) == 2 or is_object_array(audio)


def as_tensor(audio: Any, name: object) -> Tensor:
    """Any array of numbers in its own precision and scale, and in its own memory where torch can share it."""
    if isinstance(audio, Tensor):
        return audio
    try:
        samples = plain_array(audio)
        dtype = np.float64 if samples.dtype == np.longdouble else samples.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(samples, dtype, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected an array of samples, not {type(audio).__name__}") from error


def as_rows(x: Array, name: str = "x") -> list[Tensor]:
    """Each clip in float32, padding included. A tensor keeps its device and its gradient."""
    if isinstance(x, np.ndarray | Tensor) and x.ndim != 2 and not is_object_array(x):
        raise InputError(f"{name}: expected (clips, samples) of 16 kHz audio, not shape {tuple(x.shape)}")
    if not len(x):
        raise InputError(f"{name}: holds no clips")
    return [as_row(row, f"{name}[{index}]") for index, row in enumerate(x)]


def as_row(audio: Any, name: str) -> Tensor:
    """One channel of floats. Integers are refused, since their scale would be a guess."""
    row = as_tensor(audio, name)
    if row.ndim != 1 or not len(row):
        raise InputError(f"{name}: expected one channel of samples, not shape {tuple(row.shape)}")
    if not row.is_floating_point():
        raise InputError(f"{name}: expected floats in [-1, 1], not {str(row.dtype).removeprefix('torch.')}")
    return row.float()


def sounding_span(row: Tensor, shortest_end: int = 1) -> slice:
    """The row without its zero padding. Fewer zeros than `shortest_end` at its end are its own."""
    sounding = row.detach().nonzero()[:, 0]
    if not len(sounding):
        return slice(0, len(row))
    start, stop = int(sounding[0]), int(sounding[-1]) + 1
    return slice(
        start if start >= SHORTEST_PADDING else 0, stop if len(row) - stop >= shortest_end else len(row)
    )


def unpadded(row: Tensor) -> Tensor:
    return row[sounding_span(row, SHORTEST_PADDING)]


def checked_span(row: Tensor, name: str) -> slice:
    """Where the audio is, once it has passed the checks of a file."""
    span = sounding_span(row)
    # With a row of ones, ART's APGD asks whether an estimator gives probabilities.
    if not (len(row) and (row == 1).all()):
        check_audio(row[span].detach(), name)
    return span


def checked_spans(rows: Sequence[Tensor], name: str = "x") -> list[slice]:
    return [checked_span(row, f"{name}[{index}]") for index, row in enumerate(rows)]


def padded_as(audio: Tensor, span: slice, row: Tensor) -> Tensor:
    """What was made of `row[span]`, back in its place."""
    return F.pad(audio, (span.start, len(row) - span.stop))


def in_kind(rows: Iterable[Tensor], x: Array, perturbed: bool = False) -> Any:
    """The rows in the container and precision of `x`, or in float32 where that is more.

    If they are `perturbed`, float64 audio takes only their change, so that rounding spends none of a budget.
    """

    def like(row: Tensor, original: Any) -> Any:
        if not isinstance(original, Tensor):
            return like(row.detach(), as_tensor(original, "x")).numpy()
        result = row.to(original.device, torch.promote_types(original.dtype, torch.float32))
        if perturbed and original.dtype == torch.float64:
            peak = max(1.0, float(original.abs().max()))  # a decoded MP3 may overshoot
            return (original + (result - original.float())).clamp(-peak, peak)
        return result

    results = (like(row, original) for row, original in zip(rows, x, strict=True))
    if isinstance(x, Tensor):
        return torch.stack(list(results))
    if not isinstance(x, np.ndarray):
        return list(results)
    if x.ndim == 1:
        return np.fromiter(results, object, len(x))
    # Filled as the rows come, so that a corpus is never held twice.
    first = next(results)
    filled = np.fromiter(chain([first], results), (first.dtype, first.shape), len(x))
    return filled.astype(object) if x.dtype == object else filled


def as_masks(mask: Any, lengths: Sequence[int]) -> list[Tensor]:
    """For each row, which samples may change. As in ART, a mask is broadcast, and only its zeros count."""
    ragged = isinstance(mask, list | tuple) or is_object_array(mask)
    try:
        if ragged and np.ndim(mask[0]):
            rows = [
                np.broadcast_to(plain_array(row), length) for row, length in zip(mask, lengths, strict=True)
            ]
        else:
            whole = np.broadcast_to(plain_array(mask), (len(lengths), max(lengths)))
            rows = [row[:length] for row, length in zip(whole, lengths, strict=True)]
    except (ValueError, IndexError) as error:
        raise InputError("mask: expected a shape that can be broadcast to the audio's") from error
    if not all(row.dtype.kind in "biuf" and (row >= 0).all() for row in rows):
        raise InputError("mask: expected booleans, or numbers of 0 or more")
    return [torch.from_numpy(row > 0) for row in rows]
