"""A regression's spectra are blurred. This gives them the reference's own detail."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robust.cloners.network import cosine_basis, speech_mean, speech_weights
from robust.cloners.vocoder import BANDS, resulting_mel

RIPPLES = 40  # finer ones are the reference's harmonics, not its voice
MATCHED_RIPPLES = 20
NEIGHBOURS, BORROWED_SHARE = 4, 0.4


def smoothed(frames: Tensor, span: int = 3) -> Tensor:
    return F.avg_pool1d(frames.mT, span, 1, span // 2, count_include_pad=False).mT


def with_detail(envelopes: Tensor, sources: Tensor, reference: Tensor) -> Tensor:
    """For one utterance: borrow from the nearest reference frames, then match the reference's statistics."""
    basis = cosine_basis(BANDS, envelopes.device)
    to_ripples, to_bands = torch.linalg.inv(basis)[:, :RIPPLES], basis[:RIPPLES]
    made, real = resulting_mel(envelopes, sources) @ to_ripples, reference @ to_ripples
    distances = torch.cdist(smoothed(made)[0, :, :MATCHED_RIPPLES], smoothed(real)[0, :, :MATCHED_RIPPLES])
    nearest = real[:, distances.topk(NEIGHBOURS, largest=False).indices].mean(2)
    envelopes = envelopes + (BORROWED_SHARE * smoothed(nearest - made) @ to_bands).unsqueeze(1)

    def spread(mel: Tensor) -> Tensor:
        return (
            (speech_weights(mel) * ((mel - speech_mean(mel)) @ to_ripples) ** 2).sum(1, keepdim=True).sqrt()
        )

    mel, outline = resulting_mel(envelopes, sources), envelopes.logsumexp(1)
    stretch = (spread(reference) / spread(mel).clamp_min(1e-6)).clamp(0.7, 2)
    contrast = (stretch - 1) * ((outline - speech_mean(outline)) @ to_ripples)
    colour = (speech_mean(reference) - speech_mean(mel)) @ to_ripples
    return envelopes + ((contrast + colour) @ to_bands).unsqueeze(1)
