"""YourTTS, from coqui-tts."""

import shutil
import tempfile
from pathlib import Path

import librosa
import numpy as np
import torch
from torch import Tensor
from TTS.utils.manage import ModelManager
from TTS.utils.synthesizer import Synthesizer

MODEL = "tts_models/multilingual/multi-dataset/your_tts"
WINDOWS = 10
WINDOW_FRAMES = 250


class Adapter:
    def __init__(self, folder: Path | None, device: str) -> None:
        manager = ModelManager()
        folder = folder or manager.download_model(MODEL)[0].parent
        checkpoint, config = manager._find_files(folder)
        with tempfile.TemporaryDirectory() as scratch:
            # The config names its other files by absolute path. Point a copy at where they are now.
            moved = Path(shutil.copyfile(config, Path(scratch, config.name)))
            manager._update_paths(folder, moved)
            self.synthesizer = Synthesizer(
                tts_checkpoint=checkpoint, tts_config_path=moved, use_cuda=device == "cuda"
            )
        self.speakers = self.synthesizer.tts_model.speaker_manager
        self.weights = [checkpoint, self.synthesizer.encoder_checkpoint]

    def clone(self, reference: Path, content: Path, text: str, out: Path) -> None:
        samples = self.synthesizer.tts(text, speaker_name=None, language_name="en", speaker_wav=reference)
        self.synthesizer.save_wav(samples, str(out))

    def embed(self, audio: Tensor) -> Tensor:
        """The library's `compute_embedding_from_clip`, which itself passes no gradient."""
        encoder = self.speakers.encoder
        audio = self.prepare(audio)
        length = min(len(audio), WINDOW_FRAMES * encoder.audio_config["hop_length"])
        starts = np.linspace(0, len(audio) - length, WINDOWS).astype(int)
        return encoder(torch.stack([audio[start : start + length] for start in starts]), l2_norm=True).mean(0)

    def prepare(self, audio: Tensor) -> Tensor:
        """Trim and level as the encoder's config says."""
        settings = self.speakers.encoder_ap
        if settings.do_trim_silence:
            margin = settings.sample_rate // 100
            audio = audio[margin:-margin]
            _, (start, end) = librosa.effects.trim(
                audio.detach().cpu().numpy(),
                top_db=settings.trim_db,
                frame_length=settings.win_length,
                hop_length=settings.hop_length,
            )
            audio = audio[start:end]
        if settings.do_sound_norm:
            audio = audio * 0.95 / audio.abs().max()
        if settings.do_rms_norm:
            audio = audio * 10 ** (settings.db_level / 20) * audio.square().mean().rsqrt()
        return audio
