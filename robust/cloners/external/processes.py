"""What every cloner's process needs: a device, and a one-line account of its failure."""

import os

import torch


def environment_for(device: torch.device) -> dict[str, str]:
    """Most cloners take the first GPU they see, so show them only the chosen one."""
    variable, index = "CUDA_VISIBLE_DEVICES", device.index or 0
    if device.type != "cuda":
        visible = "-1"
    else:
        visible = os.environ[variable].split(",")[index] if variable in os.environ else str(index)
    return {**os.environ, variable: visible}


def describe_exit(status: int, output: bytes) -> str:
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    lines = output.decode(errors="replace").strip().splitlines()
    return f"{ending} ({lines[-1].strip()})" if lines else ending
