"""OpenVoice V2's tone colour converter, from coqui-tts, which adds no watermark."""

from pathlib import Path

import soundfile
from torch import Tensor
from torchaudio.functional import resample
from TTS.utils.audio.torch_transforms import wav_to_spec
from TTS.utils.manage import ModelManager
from TTS.vc.configs.openvoice_config import OpenVoiceConfig
from TTS.vc.models.openvoice import OpenVoice

MODEL = "voice_conversion_models/multilingual/multi-dataset/openvoice_v2"
LIKE_LIBROSA = {"resampling_method": "sinc_interp_kaiser", "lowpass_filter_width": 96, "rolloff": 0.957}


class Adapter:
    def __init__(self, folder: Path | None, device: str) -> None:
        checkpoint = (
            folder / "converter/checkpoint.pth" if folder else ModelManager().download_model(MODEL)[0]
        )
        self.weights = [checkpoint, checkpoint.with_name("config.json")]
        self.model = OpenVoice(OpenVoiceConfig())
        self.model.load_checkpoint(self.model.config, checkpoint, eval=True)
        self.model.to(device)
        self.model.ref_enc.gru.train()  # cuDNN's backward pass needs this mode, and there is no dropout
        self.audio = self.model.config.audio

    def clone(self, reference: Path, content: Path, text: str, out: Path) -> None:
        samples = self.model.voice_conversion(content, [reference])
        soundfile.write(out, samples, self.audio.output_sample_rate, subtype="FLOAT")

    def embed(self, audio: Tensor) -> Tensor:
        """The library's `extract_se`, which itself passes no gradient."""
        clip = resample(audio, 16000, self.audio.input_sample_rate, **LIKE_LIBROSA)
        spectrum = wav_to_spec(clip[None], self.audio.fft_size, self.audio.hop_length, self.audio.win_length)
        return self.model.ref_enc(spectrum.transpose(1, 2))[0]
