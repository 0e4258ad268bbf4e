"""Speaker verification as an estimator for the Adversarial Robustness Toolbox."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from robust.adaptive.settings import check_count
from robust.attacks.descent import check_gradient
from robust.audio import check_audio
from robust.batching import batch_samples, batches
from robust.defenses.acceleration import check_precision
from robust.defenses.art import as_rows, chain_bytes_per_sample
from robust.devices import choose_device, in_fast_precision
from robust.verifier import Verifier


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
        groups = batches(as_rows(x).unbind(), len, batch_samples(x.device))
        embeddings = F.normalize(torch.cat([encoder(group) for group in groups]), dim=1)
        return F.pad(embeddings @ self.enrolled.T, (0, 1), value=self.threshold)


class DistanceLoss(nn.modules.loss._Loss):
    """One minus the similarity to the labelled speaker. Unlike cross-entropy it never saturates."""

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        labels = labels.to(scores)
        # Being "nobody" means being far from the nearest speaker.
        nearest = scores[:, :-1].amax(1)
        distances = 1 - (scores * labels)[:, :-1].sum(1) - labels[:, -1] * (1 - nearest)
        return {"none": distances, "mean": distances.mean(), "sum": distances.sum()}[self.reduction]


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


class SpeakerVerifier(PyTorchClassifier):
    """Class i is the speaker of `enrolment[i]`, and the last class is nobody.

    `loss_gradient` averages `eot` passes through the preprocessors. ART's own EoT wrappers would break
    APGD, targeted attacks and restarts.
    """

    def __init__(
        self,
        enrolment: np.ndarray,
        preprocessing_defences: Preprocessor | Sequence[Preprocessor] = (),
        eot: int = 1,
        precision: str = "mixed",
        device_type: str = "gpu",
    ) -> None:
        check_count("eot", eot)
        check_precision(precision)
        rows = as_rows(enrolment)
        for index, row in enumerate(rows):
            check_audio(row, f"enrolment[{index}]")
        verifier = Verifier(choose_device("cpu" if device_type == "cpu" else None))
        steps = (
            preprocessing_defences
            if isinstance(preprocessing_defences, Sequence)
            else [preprocessing_defences]
        )
        super().__init__(
            model=Scores(verifier, verifier.embed(rows.unbind()), fast=precision != "float32"),
            loss=DistanceLoss(reduction="sum"),
            input_shape=(rows.shape[1],),
            nb_classes=len(rows) + 1,
            clip_values=(-1.0, 1.0),
            preprocessing_defences=[
                s if isinstance(s, PreprocessorPyTorch) else NumpyStep(s, device_type) for s in steps
            ],
            preprocessing=None,
            device_type=device_type,
        )
        self.eot, self.precision, self.threshold, self.enrolment = eot, precision, verifier.threshold, rows

    def one_hot(self, y: np.ndarray | Tensor) -> np.ndarray:
        labels = y.cpu().numpy() if isinstance(y, Tensor) else np.asarray(y)
        if labels.ndim == 2 and labels.shape[1] == self.nb_classes:
            return labels
        return np.eye(self.nb_classes, dtype=np.float32)[labels.reshape(-1).astype(int)]

    def similarity(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Of each preprocessed row to its labelled speaker. From `threshold` up it is accepted."""
        return np.asarray((self.predict(x) * self.one_hot(y)).sum(1))

    def compute_loss(self, x: Any, y: Any, reduction: str = "none", **kwargs: Any) -> Any:
        """The mean of `eot` passes, since APGD compares losses to choose its step size."""
        one_pass = super().compute_loss
        return sum(one_pass(x, self.one_hot(y), reduction, **kwargs) for _ in range(self.eot)) / self.eot

    def loss_gradient(self, x: Any, y: Any, training_mode: bool = False, **kwargs: Any) -> Any:
        rows, labels = as_rows(x).detach().to(self.device), torch.from_numpy(self.one_hot(y)).to(self.device)
        total = torch.zeros_like(rows)
        passes = (row for row in range(len(rows)) for _ in range(self.eot))
        limit = batch_samples(self.device, chain_bytes_per_sample(self.preprocessing_operations))
        for batch in batches(passes, lambda _: rows.shape[1], limit):
            index = torch.tensor(batch, device=self.device)
            total.index_add_(
                0, index, super().loss_gradient(rows[index], labels[index], training_mode, **kwargs)
            )
        check_gradient(total.unbind(), [f"x[{row}]" for row in range(len(rows))])
        return total / self.eot if isinstance(x, Tensor) else (total / self.eot).cpu().numpy()
