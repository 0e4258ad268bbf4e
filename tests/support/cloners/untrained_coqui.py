"""`python untrained_coqui.py NAME FOLDER CLIP`, in an environment that has coqui-tts.

Fills FOLDER with untrained weights in the published layout, and saves the library's own embedding of CLIP.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch


def yourtts(folder, clip):
    from TTS.config.shared_configs import BaseAudioConfig
    from TTS.encoder.configs.speaker_encoder_config import SpeakerEncoderConfig
    from TTS.encoder.utils.generic_utils import setup_encoder_model
    from TTS.tts.configs.vits_config import VitsArgs, VitsConfig
    from TTS.tts.models.vits import Vits

    spectrum = {"fft_size": 512, "win_length": 400, "hop_length": 160, "num_mels": 64, "preemphasis": 0.97}
    levels = {"do_trim_silence": True, "trim_db": 20, "do_rms_norm": True, "db_level": -27.0}
    network = {"model_name": "resnet", "input_dim": 64, "proj_dim": 512, "log_input": True}
    encoder = SpeakerEncoderConfig(
        model_params={**network, "use_torch_spec": True},
        audio=BaseAudioConfig(sample_rate=16000, **spectrum, **levels),
        **dict.fromkeys(["num_loader_workers", "num_classes_in_batch", "num_utter_per_class"], 1),
    )
    encoder.save_json(folder / "config_se.json")
    torch.save({"model": setup_encoder_model(encoder).state_dict()}, folder / "model_se.pth")
    (folder / "language_ids.json").write_text(json.dumps({"en": 0, "fr-fr": 1, "pt-br": 2}))
    speakers = {f"{name}.wav": {"name": name, "embedding": [0.0] * 512} for name in "ab"}
    (folder / "speakers.json").write_text(json.dumps(speakers))

    def config(home):
        arguments = VitsArgs(
            hidden_channels=16,
            hidden_channels_ffn_text_encoder=16,
            num_layers_text_encoder=1,
            num_layers_posterior_encoder=1,
            upsample_initial_channel_decoder=32,
            init_discriminator=False,
            use_d_vector_file=True,
            d_vector_dim=512,
            d_vector_file=[f"{home}/speakers.json"],
            use_language_embedding=True,
            language_ids_file=f"{home}/language_ids.json",
            speaker_encoder_model_path=f"{home}/model_se.pth",
            speaker_encoder_config_path=f"{home}/config_se.json",
        )
        audio = BaseAudioConfig(sample_rate=16000)
        return VitsConfig(model_args=arguments, audio=audio, text_cleaner="multilingual_cleaners")

    model = Vits(config(folder))
    torch.save({"model": model.state_dict()}, folder / "model_file.pth")
    config("/the/publisher/machine").save_json(folder / "config.json")
    return model.speaker_manager.compute_embedding_from_clip(clip)


def tortoise(folder, clip):
    from TTS.tts.configs.tortoise_config import TortoiseArgs, TortoiseConfig
    from TTS.tts.models.tortoise import Tortoise

    widths = ["ar_model_dim", "diff_model_channels", "diff_in_latent_channels"]
    widths += ["clvp_dim_text", "clvp_dim_speech", "clvp_dim_latent"]
    counts = ["ar_layers", "ar_heads", "diff_num_layers", "diff_num_heads"]
    counts += ["clvp_text_enc_depth", "clvp_text_heads", "clvp_speech_enc_depth", "clvp_speech_heads"]
    config = TortoiseConfig(model_args=TortoiseArgs(**dict.fromkeys(widths, 32), **dict.fromkeys(counts, 1)))
    config.save_json(folder / "config.json")
    model = Tortoise(config)
    with torch.no_grad():
        model.autoregressive.mel_head.bias[model.autoregressive.stop_mel_token] = 4  # or it never stops
        for parameter in model.autoregressive.conditioning_encoder.parameters():
            parameter += 0.05 * torch.randn_like(parameter)  # its attention starts switched off
    files = {
        ".models/autoregressive.pth": model.autoregressive.state_dict(),
        ".models/diffusion_decoder.pth": model.diffusion.state_dict(),
        ".models/clvp2.pth": model.clvp.state_dict(),
        ".models/vocoder.pth": {"model_g": model.vocoder.state_dict()},
        "data/mel_norms.pth": 1 + torch.rand(80),
    }
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save(contents, folder / name)
    model.load_checkpoint(config, folder, eval=True)
    return model.clone_voice(clip)["auto_conditioning"]


def openvoice(folder, clip):
    from TTS.vc.configs.openvoice_config import OpenVoiceConfig
    from TTS.vc.models.openvoice import OpenVoice

    model = OpenVoice(OpenVoiceConfig()).eval()  # full size: its loader reads no sizes from the config
    with torch.no_grad():
        for name, parameter in model.ref_enc.convs.named_parameters():
            parameter *= 0 if name.endswith("bias") else 2.5  # or the biases drown the clip
    (folder / "converter").mkdir()
    data = {"sampling_rate": 22050, "filter_length": 1024, "hop_length": 256, "win_length": 1024}
    (folder / "converter/config.json").write_text(json.dumps({"data": data}))
    torch.save({"model": model.state_dict()}, folder / "converter/checkpoint.pth")
    return model.extract_se(clip)[0]


if __name__ == "__main__":
    name, folder, clip = sys.argv[1:]
    torch.manual_seed(0)
    np.save(Path(folder, "embedding.npy"), np.ravel(globals()[name](Path(folder), clip)))
