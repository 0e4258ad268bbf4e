"""Choosing a device, and the fastest precision on it."""

import copy
from typing import TypeVar

import torch
from torch import nn

from robust.errors import InputError

Model = TypeVar("Model", bound=nn.Module)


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


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def in_fast_precision(model: Model, device: torch.device) -> Model:
    """A copy whose weights, and so its matrix products, are in `fast_dtype`. Signals stay float32."""
    fast = copy.deepcopy(model).to(device)
    for parameter in fast.parameters():
        parameter.data = parameter.data.to(fast_dtype(device))
    return fast
