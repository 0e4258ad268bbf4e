"""Speaker verification as an estimator for the Adversarial Robustness Toolbox."""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from robust.adaptive.settings import check_count
from robust.arrays import Array, as_rows, checked_spans, in_kind, padded_as, sounding_span
from robust.attacks.descent import check_gradient
from robust.corpus import Clip
from robust.defenses.acceleration import check_precision
from robust.defenses.art import PurifierDefense, equal_batches
from robust.defenses.checks import gradient_of
from robust.defenses.purifier import Purifier
from robust.devices import batch_samples, batches, choose_device, in_fast_precision, true_float32
from robust.errors import InputError, checked_seed, gradient_fault
from robust.noise import Noise, seed_for
from robust.verifier import Verifier


class NumpyStep(PreprocessorPyTorch):
    """Lets one of ART's NumPy preprocessors join a PyTorch chain, with its own gradient estimate."""

    def __init__(self, step: Preprocessor, device_type: str) -> None:
        super().__init__(
            device_type, is_fitted=True, apply_fit=step.apply_fit, apply_predict=step.apply_predict
        )
        self.step = step

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        return ThroughNumpy.apply(x, self.step), y


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Preprocessor) -> Tensor:
        ctx.step, ctx.x = step, x.detach().cpu().numpy().copy()
        return x.new_tensor(step(ctx.x.copy())[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.new_tensor(ctx.step.estimate_gradient(ctx.x, gradient.cpu().numpy())), None


@contextmanager
def globally_seeded(device: torch.device, *address: object) -> Iterator[None]:
    """ART's preprocessors draw from the global generators, which are left as they were."""
    seed, python_state, numpy_state = seed_for(*address), random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def noise_after(defenses: int, noise: Noise) -> Noise:
    """For the purifier that follows so many others. The first has the noise that it would have alone."""
    return Noise([seed_for("defense", defenses, seed) for seed in noise.seeds]) if defenses else noise


class PreprocessorChain(Purifier):
    """The steps as one purifier. It has no weights of its own to copy or convert."""

    def __init__(self, steps: Sequence[PreprocessorPyTorch]) -> None:
        super().__init__()
        self.steps = [step for step in steps if step.apply_predict]
        self.defenses = [step for step in self.steps if isinstance(step, PurifierDefense)]

    @property
    def bytes_per_sample(self) -> int:
        return sum(step.for_gradients.bytes_per_sample for step in self.defenses)

    def __deepcopy__(self, memo: object) -> "PreprocessorChain":
        return self

    def placed(self) -> Iterator[tuple[int, PreprocessorPyTorch, int]]:
        """Each step with its place, and the number of purifiers before it."""
        for place, step in enumerate(self.steps):
            yield place, step, sum(isinstance(earlier, PurifierDefense) for earlier in self.steps[:place])

    def forward(self, audio: Tensor, guidance: Tensor, noise: Noise) -> Tensor:
        return self.stages(audio, guidance, noise)[-1]

    def stages(self, audio: Tensor, guidance: Tensor, noise: Noise) -> list[Tensor]:
        """Those of the last step, for rows that are all draws of one clip."""
        stages = [audio]
        for place, step, defenses in self.placed():
            audio = stages[-1]
            if isinstance(step, PurifierDefense):
                guidance = step.guidance_for(audio[0])
                guidance = guidance.expand(len(audio), *guidance.shape)
                stages = step.for_gradients.stages(audio, guidance, noise_after(defenses, noise))
            else:
                with globally_seeded(audio.device, place, *noise.seeds):
                    stages = [step.forward(audio.contiguous(), None)[0]]
        return stages

    def one_pass(
        self, rows: Sequence[Tensor], labels: Tensor | None, seed: int | None, call: int
    ) -> tuple[Sequence[Tensor], Tensor | None]:
        """The estimator's pass over different clips. Without a `seed`, each defence keeps its own."""
        for place, step, defenses in self.placed():
            if isinstance(step, PurifierDefense):
                step_seed = checked_seed(step.seed) if seed is None else seed
                rows = step.purified(rows, step_seed, partial(noise_after, defenses))
                continue
            with globally_seeded(rows[0].device, "pass", self.seed_or_own(seed), call, place):
                results = [
                    step.forward(
                        torch.stack([rows[i] for i in batch]), None if labels is None else labels[batch]
                    )
                    for batch in equal_batches(rows, batch_samples(rows[0].device))
                ]
            rows = [row for audio, _ in results for row in audio]
            labels = None if labels is None else torch.cat([part for _, part in results])
        return rows, labels

    def seed_or_own(self, seed: int | None) -> int:
        """The seed of the whole: the given one, or else the first defence's."""
        return checked_seed(self.defenses[0].seed if self.defenses else 0) if seed is None else seed

    @torch.enable_grad()
    def check_gradients(self, clip: Clip, device: torch.device) -> None:
        """Our purifiers' must be true. ART's steps may estimate theirs, but not as zero."""
        for step in self.steps:
            if isinstance(step, PurifierDefense):
                step.check_gradient(clip)
                continue
            row = clip.audio[None].to(device, copy=True).requires_grad_()
            with globally_seeded(device, "check"):
                gradient = gradient_of(step.forward(row.clone(), None)[0].square().sum(), row)
            if fault := gradient_fault(float(gradient.abs().sum())):
                raise InputError(f"{type(step).__name__}: its gradient is {fault}; use gradient='bpda'")


def refuse_unknown(caller: str, options: Collection[str]) -> None:
    if options:
        raise InputError(f"{caller}: unknown options {', '.join(sorted(options))}")


def unpadded(x: Array, name: str = "x") -> list[Tensor]:
    rows = as_rows(x, name)
    return [row[span] for row, span in zip(rows, checked_spans(rows, name), strict=True)]


class Scores(nn.Module):
    """Similarity to each enrolled speaker, then the threshold as the score of "nobody"."""

    enrolled: Tensor

    def __init__(self, verifier: Verifier, enrolled: Tensor, fast: bool) -> None:
        super().__init__()
        self.encoder, self.threshold = verifier.encoder, verifier.threshold
        self.for_gradients = in_fast_precision(self.encoder, verifier.device) if fast else self.encoder
        self.register_buffer("enrolled", enrolled)

    def forward(self, x: Tensor) -> Tensor:
        encoder = self.for_gradients if x.requires_grad else self.encoder
        groups = batches((row[sounding_span(row)] for row in as_rows(x)), len, batch_samples(x.device))
        return self.of_embeddings(F.normalize(torch.cat([encoder(group) for group in groups]), dim=1))

    def of_embeddings(self, embeddings: Tensor) -> Tensor:
        embeddings = embeddings.to(self.enrolled.device)
        return F.pad(embeddings @ self.enrolled.T, (0, 1), value=self.threshold)


class DistanceLoss(nn.modules.loss._Loss):
    """One minus the similarity to the labelled speaker. Unlike cross-entropy it never saturates."""

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        labels = labels.to(scores)
        # Being "nobody" means being far from the nearest speaker.
        nearest = scores[:, :-1].amax(1)
        distances = 1 - (scores * labels)[:, :-1].sum(1) - labels[:, -1] * (1 - nearest)
        return reduced(distances, self.reduction)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]


class SpeakerVerifier(PyTorchClassifier):
    """Class i is the speaker of `enrolment[i]`, and the last class is nobody.

    `loss_gradient` averages `eot` passes through the preprocessors. ART's own EoT wrappers would break
    APGD, targeted attacks and restarts. `seed` governs all their noise, and is by default the defence's.
    """

    def __init__(
        self,
        enrolment: np.ndarray,
        preprocessing_defences: Preprocessor | Sequence[Preprocessor] = (),
        eot: int = 1,
        precision: str = "mixed",
        device_type: str = "gpu",
        seed: int | None = None,
    ) -> None:
        check_count("eot", eot)
        check_precision(precision)
        self.enrolment = unpadded(enrolment, "enrolment")
        self._verifier = Verifier(choose_device("cpu" if device_type == "cpu" else None))
        steps = (
            preprocessing_defences
            if isinstance(preprocessing_defences, Sequence)
            else [preprocessing_defences]
        )
        for step in steps:
            if not step.apply_predict:
                raise InputError(f"{type(step).__name__}: would never run; give it apply_predict=True")
        self._scores = Scores(self._verifier, self._verifier.embed(self.enrolment), precision != "float32")
        super().__init__(
            model=self._scores,
            loss=DistanceLoss(reduction="sum"),
            input_shape=(max(map(len, enrolment)),),
            nb_classes=len(enrolment) + 1,
            clip_values=(-1.0, 1.0),
            preprocessing_defences=[
                s if isinstance(s, PreprocessorPyTorch) else NumpyStep(s, device_type) for s in steps
            ],
            preprocessing=None,
            device_type=device_type,
        )
        self.eot, self.precision, self.threshold = eot, precision, self._verifier.threshold
        self._given_seed, self._passes = None if seed is None else checked_seed(seed), count()
        if seed is not None and any(defense.seed not in (0, seed) for defense in self.chain.defenses):
            raise InputError(f"seed {seed}: would override a defence's own; give only one of them a seed")

    @property
    def chain(self) -> PreprocessorChain:
        return PreprocessorChain(self.preprocessing_operations)

    @property
    def seed(self) -> int:
        return self.chain.seed_or_own(self._given_seed)

    def one_hot(self, y: np.ndarray | Tensor, rows: int | None = None) -> np.ndarray:
        labels = y.cpu().numpy() if isinstance(y, Tensor) else np.asarray(y)
        if labels.ndim != 2 or labels.shape[1] != self.nb_classes:
            if not np.isin(labels, range(self.nb_classes)).all():
                raise InputError(f"y: expected classes from 0 to {self.nb_classes - 1}, or one-hot rows")
            labels = labels.reshape(-1, 1) == np.arange(self.nb_classes)
        if rows is not None and len(labels) != rows:
            raise InputError(f"y: expected a label for each of {rows} rows, not {len(labels)}")
        return labels.astype(np.float32)

    def similarity(self, x: Array, y: np.ndarray) -> np.ndarray:
        """Of each preprocessed row to its labelled speaker. From `threshold` up it is accepted."""
        labels = self.one_hot(y, None if np.shape(y) in ((), (1,)) else len(x))
        return np.asarray((self.preprocessed_scores(x) * labels).sum(1))

    def predict(
        self, x: np.ndarray, batch_size: int = 128, training_mode: bool = False, **kwargs: Any
    ) -> Any:
        """Batches are as large as memory allows, and nothing here trains."""
        refuse_unknown("predict", kwargs)
        return self.preprocessed_scores(x)

    @true_float32()
    def preprocessed_scores(self, x: Array) -> np.ndarray:
        predict, rows = super().predict, [row.detach().cpu() for row in unpadded(x)]
        return np.concatenate([predict(audio.numpy()) for _, audio in self.batched(rows, range(len(rows)))])

    def unprocessed_scores(self, clips: Sequence[Clip]) -> Tensor:
        return self._scores.of_embeddings(self._verifier.embed(clip.audio for clip in clips)).cpu()

    def batched(self, rows: Sequence[Tensor], order: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """The indices of each batch, and its rows padded to one length, as ART needs them."""
        limit = batch_samples(self.device, self.chain.bytes_per_sample)
        for batch in batches(order, lambda index: len(rows[index]), limit):
            yield batch, pad_sequence([rows[index] for index in batch], batch_first=True)

    def _apply_preprocessing(self, x: Any, y: Any, fit: bool = False, no_grad: bool = True) -> Any:
        """Every step sees the rows without their padding."""
        rows = [row.to(self.device) for row in unpadded(x)]
        labels = None if y is None else torch.as_tensor(y, device=self.device)
        with torch.set_grad_enabled(not no_grad):
            passed, labels = self.chain.one_pass(rows, labels, self._given_seed, next(self._passes))
            audio = pad_sequence(list(passed), batch_first=True)
        if isinstance(x, Tensor):
            return audio, labels
        return audio.cpu().numpy(), None if labels is None else labels.cpu().numpy()

    @true_float32()
    def compute_loss(self, x: Any, y: Any, reduction: str = "none", **kwargs: Any) -> Any:
        """The mean of `eot` passes, since APGD compares losses to choose its step size."""
        refuse_unknown("compute_loss", kwargs)
        one_pass, rows, labels = super().compute_loss, unpadded(x), self.one_hot(y, len(x))
        passes = [
            one_pass(audio.numpy(force=True), labels[batch], "none")
            for _ in range(self.eot)
            for batch, audio in self.batched(rows, range(len(rows)))
        ]
        loss = reduced(torch.from_numpy(np.concatenate(passes)).view(self.eot, -1).mean(0), reduction)
        return loss.to(x.device) if isinstance(x, Tensor) else loss.numpy()

    def loss_gradient(self, x: Any, y: Any, training_mode: bool = False, **kwargs: Any) -> Any:
        """It is zero in the padding, so attacks that follow it leave that silent."""
        refuse_unknown("loss_gradient", kwargs)
        padded = as_rows(x)
        spans, labels = checked_spans(padded), torch.from_numpy(self.one_hot(y, len(padded))).to(self.device)
        rows = [row[span].detach().to(self.device) for row, span in zip(padded, spans, strict=True)]
        means = list(map(torch.zeros_like, rows))
        for batch, audio in self.batched(rows, [row for row in range(len(rows)) for _ in range(self.eot)]):
            gradients = super().loss_gradient(audio, labels[batch], training_mode)
            for index, gradient in zip(batch, gradients, strict=True):
                means[index] += gradient[: len(rows[index])] / self.eot
        check_gradient(means, [f"x[{row}]" for row in range(len(rows))])
        return in_kind(map(padded_as, means, spans, padded), x)
