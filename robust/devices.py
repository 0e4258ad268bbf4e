"""Devices: choosing one, the precision to use on it, and batches that fit its memory."""

import copy
import ctypes
import logging
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from robust.errors import InputError, RobustVoiceError

CPU_WORKING_MEMORY = 400_000_000  # a larger batch is hardly quicker: it leaves the cache
EXACT_BYTES, BPDA_BYTES = 3500, 1000  # for each sample of a float32 gradient through `compact` and GE2E
kept_share = ContextVar("kept_share", default=1.0)
"""Of the memory that a sampler would fill with the activations of its steps, how much it may."""
log = logging.getLogger(__name__)


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or CUDA where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"device {name}: expected cpu, cuda or cuda:N") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device {name}: expected cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name}: this machine has {torch.cuda.device_count()} CUDA devices")
    return device


def sent(values: Sequence[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Numbers on a device. A plain copy would wait until a GPU had finished all its work."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        native &= torch.backends.cpu.get_cpu_capability() == "AVX512"  # the environment may hold it to AVX2
    return torch.bfloat16 if native else torch.float32


def in_fast_precision[Model: nn.Module](
    model: Model, device: torch.device, parts: Sequence[nn.Module] | None = None
) -> Model:
    """A copy whose weights (or those of its `parts`) are in `fast_dtype`. Signals stay float32."""
    fast = copy.deepcopy(model).to(device)
    chosen = {module for part in ([model] if parts is None else parts) for module in part.modules()}
    for original, module in zip(model.modules(), fast.modules(), strict=True):
        if original not in chosen:
            continue
        if isinstance(module, nn.RNNBase) and device.type == "cuda":
            module.flatten_parameters()  # cuDNN's float32 LSTM already runs on tensor cores
            continue
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(fast_dtype(device))
    return fast


@contextmanager
def true_float32(tf32: bool = False) -> Iterator[None]:
    """By default cuDNN rounds float32 to TF32, which keeps 10 of its 23 bits. Also a decorator.

    With `tf32`, matrix products round as well.
    """
    backends: Any = torch.backends
    kernels = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    before = [kernel.fp32_precision for kernel in kernels]
    # PyTorch refuses to read its older switches once the newer ones disagree, so those are the ones set.
    backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = tf32
    try:
        yield
    finally:
        backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32 = before[0] == "tf32", before[2] == "tf32"
        for kernel, precision in zip(kernels, before, strict=True):
            kernel.fp32_precision = precision


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each step would fault its activations in again."""
    if library := glibc():
        trim_threshold, mmap_max = -1, -4
        library.mallopt(trim_threshold, 2**31 - 1)
        library.mallopt(mmap_max, 0)


def release_freed_memory() -> None:
    """Between pieces of work. What is kept has holes that new shapes do not fit, so it would grow."""
    if library := glibc():
        library.malloc_trim(0)


def free_memory(device: torch.device) -> int:
    """In bytes, counting what PyTorch has cached but does not use."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return int(psutil.virtual_memory().available)


def peak_memory(device: torch.device) -> dict[str, int]:
    """The most bytes that this process has held, of each kind of memory."""
    if sys.platform == "win32":
        import psutil

        peaks = {"RAM": psutil.Process().memory_info().peak_wset}
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks = {"RAM": unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
    return peaks | ({"GPU memory": torch.cuda.max_memory_reserved(device)} if device.type == "cuda" else {})


def working_memory(device: torch.device) -> int:
    """What one batch may use. On a GPU it is a power of two, so that batches seldom differ between runs."""
    if device.type == "cuda":
        return 1 << int(0.6 * free_memory(device)).bit_length() - 1
    return CPU_WORKING_MEMORY


def batch_samples(device: torch.device, purifier_bytes_per_sample: int = 0, exact: bool = True) -> int:
    """How much audio goes through the networks at once. Only an `exact` gradient keeps a purifier's work."""
    return working_memory(device) // max(EXACT_BYTES if exact else BPDA_BYTES, purifier_bytes_per_sample)


def batches[Item](items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive items whose sizes add up to `limit` at most. A larger item goes alone."""
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


def shrinking[Item](
    work: Callable[[int], Item], limit: int, least: int, share: float = 1
) -> tuple[Item, int, float]:
    """Do `work(limit)`, halving the limit while the GPU runs out of memory.

    `kept_share` is halved with it, or a sampler would fill what the smaller batch frees. At the `least`
    batch it becomes zero. Gives the limit and the share that served.
    """
    while True:
        before = kept_share.set(share)
        try:
            return work(limit), limit, share
        except torch.OutOfMemoryError as error:
            if limit <= least and not share:
                raise RobustVoiceError(
                    "out of memory on one draw of one clip; cut the clips shorter"
                ) from error
        finally:
            kept_share.reset(before)
        limit, share = (limit // 2, share / 2) if limit > least else (limit, 0)
        log.info("Out of memory: going on in less")
