"""Weights files: safetensors whose metadata holds a format version and the network's settings."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from robust.devices import Model
from robust.errors import InputError
from robust.files import replacing

FORMAT = 1


def save_weights(
    path: Path, model: nn.Module, settings: dict[str, Any], dtype: torch.dtype = torch.float16
) -> None:
    tensors = {key: value.detach().cpu().to(dtype).contiguous() for key, value in model.state_dict().items()}
    metadata = {"robust-voice": json.dumps({"format": FORMAT, "settings": settings})}
    with replacing(path) as scratch:
        scratch.write_bytes(save(tensors, metadata))  # save_file would make it private to this user


def load_weights(path: Path, build: Callable[[dict[str, Any]], Model]) -> Model:
    """Build a frozen float32 model from a file's settings and fill it."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["robust-voice"])
            if header["format"] > FORMAT:
                raise InputError(f"{path}: has format {header['format']}; upgrade robust-voice to open it")
            model = build(header["settings"])
            model.load_state_dict({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path}: damaged or not a safetensors file ({error})") from error
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path}: does not hold this network's weights") from error
    return model.requires_grad_(False).eval()


def fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()
