"""SpeechBrain's ECAPA-TDNN, the verifier of xSVA."""

import sys
from collections.abc import Sequence

from torch import Tensor

from robust.encoders.encoder import Encoder, checkpoint, without_padding
from robust.errors import InputError, needs_extra

REPOSITORY = "speechbrain/spkrec-ecapa-voxceleb"
BANDS = 80


class ECAPA(Encoder):
    """Only the weights are read from `source`: its hyperparams.yaml could run any code."""

    name = "ecapa"
    threshold = 0.25

    def __init__(self, source: str | None = None) -> None:
        super().__init__()
        with needs_extra("ecapa"):
            from speechbrain.lobes.features import Fbank
            from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
            from speechbrain.utils.importutils import LazyModule
        # Its placeholders for optional packages raise when anything looks through sys.modules.
        for name in [name for name, module in sys.modules.items() if issubclass(type(module), LazyModule)]:
            del sys.modules[name]

        state = checkpoint(self.name, source, REPOSITORY, ["embedding_model.ckpt"])
        try:
            width, size = len(state["blocks.0.conv.conv.weight"]), len(state["fc.conv.weight"])
            self.network = ECAPA_TDNN(BANDS, channels=[*[width] * 4, 3 * width], lin_neurons=size)
            self.network.load_state_dict(state)
        except (KeyError, RuntimeError) as error:
            raise InputError(f"ecapa={source}: does not hold ECAPA-TDNN's weights") from error
        self.features = Fbank(n_mels=BANDS)
        self.requires_grad_(False).eval()

    def forward(self, rows: Sequence[Tensor]) -> Tensor:
        return without_padding(self.embed, rows)

    def embed(self, audio: Tensor) -> Tensor:
        features = self.features(audio)
        return self.network(features - features.mean(1, keepdim=True))[:, 0]
