"""SV2TTS, from a checkout of CorentinJ/Real-Time-Voice-Cloning, as its `demo_cli.py` runs it."""

from pathlib import Path

import numpy as np
from encoder import inference as encoder
from scipy.io import wavfile
from synthesizer.inference import Synthesizer
from vocoder import inference as vocoder


class Adapter:
    def __init__(self, folder: Path, device: str) -> None:
        saved = folder / "saved_models/default"
        self.weights = [saved / "encoder.pt", saved / "synthesizer.pt", saved / "vocoder.pt"]
        encoder.load_model(self.weights[0], device)
        self.synthesizer = Synthesizer(self.weights[1])
        self.synthesizer.load()  # left to the first clone, it would use up that clone's random numbers
        vocoder.load_model(self.weights[2])

    def clone(self, reference: Path, content: Path, text: str, out: Path) -> None:
        embedding = encoder.embed_utterance(encoder.preprocess_wav(reference))
        (mel,) = self.synthesizer.synthesize_spectrograms([text], [embedding])
        rate = self.synthesizer.sample_rate
        # The demo adds a second of silence, then trims the long gaps that the synthesizer leaves.
        samples = encoder.preprocess_wav(np.pad(vocoder.infer_waveform(mel), (0, rate)))
        wavfile.write(out, rate, samples.astype(np.float32))
