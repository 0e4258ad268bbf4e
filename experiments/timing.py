"""The speed benchmark: our gradient steps beside the published loop, on the same weights and noise."""

import time
from collections.abc import Callable, Sequence
from itertools import product
from statistics import median

import torch
import torch.nn.functional as F
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

from robust.adaptive.protection import Protector
from robust.adaptive.settings import Settings
from robust.audio import RATE
from robust.corpus import Clip, demo_clips
from robust.defenses.phonepure import PhonePuRe
from robust.devices import fast_dtype
from robust.experiments.baseline import published_gradient
from robust.experiments.sweep import with_random_signs

Step = Callable[[int], Tensor]


def speech_of_length(seconds: float) -> Clip:
    """Demo speech, repeated or cut. The phones do not change the time, so it has no words."""
    audio, samples = demo_clips()[0].audio, round(seconds * RATE)
    return Clip("speed", audio.repeat(samples // len(audio) + 1)[:samples], text="")


def median_seconds(steps: Sequence[Step], repeats: int) -> list[float]:
    """The contenders take turns, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in steps]
    for repeat in range(repeats + 1):
        for step, record in zip(steps, times, strict=True):
            start = time.perf_counter()
            step(repeat).cpu()  # waits for a GPU
            record.append(time.perf_counter() - start)
    return [median(record[1:]) for record in times]


def contenders(purifier: PhonePuRe, protector: Protector, clip: Clip, eot: int, seed: int) -> list[Step]:
    """The published loop, our BPDA step and our exact step."""
    subject = protector.subject(clip, demo_clips()[-1])
    audio = with_random_signs(clip, 0.01, seed).audio.to(protector.device)

    def published(step: int) -> Tensor:
        return published_gradient(purifier, protector.verifier.encoder, subject, audio, eot, seed, step)

    def ours(gradient: str) -> Step:
        objective = protector.objective(Settings("attackvc", gradient, eot, seed=seed))
        return lambda step: objective.gradients([subject], [audio], step)[0]

    return [published, ours("bpda"), ours("exact")]


def print_timings(
    weights: str, device: str | None, lengths: Sequence[float], eots: Sequence[int], repeats: int, seed: int
) -> None:
    purifier = PhonePuRe.load(weights)
    protector = Protector(purifier, device)
    purifier.to(protector.device)
    headings = (
        "Clip (s)",
        "EOT",
        "Published\nloop (ms)",
        "Our BPDA\n(ms)",
        "Speed-up",
        "Gradient\ncosine",
        "Our exact\n(ms)",
    )
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for seconds, eot in product(lengths, eots):
        steps = contenders(purifier, protector, speech_of_length(seconds), eot, seed)
        published, bpda, exact = (1000 * taken for taken in median_seconds(steps, repeats))
        cosine = F.cosine_similarity(steps[0](0).double(), steps[1](0).double(), 0, eps=1e-30)
        figures = (
            f"{published:.0f}",
            f"{bpda:.0f}",
            f"{published / bpda:.2f}x",
            f"{cosine:.3f}",
            f"{exact:.0f}",
        )
        table.add_row(f"{seconds:g}", str(eot), *figures)
    Console().print(table)
    on_gpu = protector.device.type == "cuda"
    hardware = (
        torch.cuda.get_device_name(protector.device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"Median of {repeats} steps on {hardware}, with {weights} weights and the GE2E encoder.")
    print(f"The published loop runs in torch.float32, and ours in {fast_dtype(protector.device)}.")
