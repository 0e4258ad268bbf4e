import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from judges import campplus

from robust.catalog import load_encoder
from robust.corpus import load_clips
from robust.errors import InputError
from robust.verifier import Verifier, equal_error

CPU = torch.device("cpu")
# The published model's hyperparams.yaml, narrowed, less its classifier.
HYPERPARAMETERS = """
compute_features: !new:speechbrain.lobes.features.Fbank {n_mels: 80}
mean_var_norm: !new:speechbrain.processing.features.InputNormalization {norm_type: sentence, std_norm: False}
embedding_model: !new:speechbrain.lobes.models.ECAPA_TDNN.ECAPA_TDNN
  {input_size: 80, channels: [32, 32, 32, 32, 96], kernel_sizes: [5, 3, 3, 3, 1], dilations: [1, 2, 3, 4, 1],
   attention_channels: 128, lin_neurons: 192}
modules:
  compute_features: !ref <compute_features>
  mean_var_norm: !ref <mean_var_norm>
  embedding_model: !ref <embedding_model>
"""


@pytest.fixture(scope="module")
def speechbrain(tmp_path_factory):
    """SpeechBrain's own verifier with untrained weights, and a folder that holds them."""
    speaker = pytest.importorskip("speechbrain.inference.speaker")
    from hyperpyyaml import load_hyperpyyaml

    torch.manual_seed(0)
    folder, parts = tmp_path_factory.mktemp("ecapa"), load_hyperpyyaml(HYPERPARAMETERS)
    torch.save(parts["embedding_model"].state_dict(), folder / "embedding_model.ckpt")
    load_encoder(f"ecapa={folder}", CPU)  # which also clears SpeechBrain's placeholders out of sys.modules
    modules = {**parts["modules"], "mean_var_norm_emb": torch.nn.Identity()}
    return speaker.SpeakerRecognition(modules, parts, run_opts={"device": "cpu"}), folder


def assert_gradient_descends(encoder, clip, other):
    audio = clip.audio.clone().requires_grad_()
    similarity = F.cosine_similarity(*encoder([audio, other.audio]), 0)
    (gradient,) = torch.autograd.grad(similarity, audio)
    stepped = clip.audio - 1e-3 * gradient / gradient.square().sum()
    fall = similarity - F.cosine_similarity(*encoder([stepped, other.audio]), 0)
    assert fall.item() == pytest.approx(1e-3, rel=0.3)


def test_ecapa_is_speechbrains_from_a_folder_or_the_hub(speechbrain, demo, monkeypatch):
    theirs, folder = speechbrain
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, file: folder / file)
    expected = torch.cat([theirs.encode_batch(clip.audio)[0] for clip in demo])
    for spec in ("ecapa", f"ecapa={folder}"):
        ours = load_encoder(spec, CPU)
        assert torch.allclose(ours([clip.audio for clip in demo]), expected, atol=1e-4)
    assert_gradient_descends(ours, demo[2], demo[4])


def test_campplus_matches_an_independent_implementation(campplus_folder, demo):
    ours = load_encoder(f"campplus={campplus_folder}", CPU)
    for clip in demo[:3]:
        assert F.cosine_similarity(ours([clip.audio])[0], campplus(clip.audio), 0) > 0.9999
    assert_gradient_descends(ours, demo[2], demo[4])


def test_another_models_checkpoint_is_named(speechbrain, tmp_path):
    with pytest.raises(InputError, match="does not hold CAM"):
        load_encoder(f"campplus={speechbrain[1]}/embedding_model.ckpt", CPU)
    (tmp_path / "embedding_model.ckpt").write_text("version https://git-lfs")
    with pytest.raises(InputError, match=r"embedding_model.ckpt: not a PyTorch checkpoint"):
        load_encoder(f"ecapa={tmp_path}", CPU)


@pytest.mark.parametrize(("name", "rates"), [("ge2e", (0.03, 0.05)), ("standin", (0, 0.08))])
def test_unseen_speakers_are_told_apart(speech, name, rates):
    clips = load_clips(speech / "dev")
    embeddings = Verifier(CPU, load_encoder(name, CPU)).embed(clip.audio for clip in clips)
    assert rates[0] <= equal_error(embeddings, [clip.speaker for clip in clips])[1] <= rates[1]


@given(seed=st.integers(0, 99), spread=st.floats(0.3, 2))
def test_calibration_balances_the_two_errors(seed, spread):
    generator, speakers = torch.Generator().manual_seed(seed), torch.arange(60) // 6
    centres, noise = torch.randn(10, 8, generator=generator), torch.randn(60, 8, generator=generator)
    voices = F.normalize(centres[speakers] + spread * noise)
    threshold, rate = equal_error(voices, list(map(str, speakers.tolist())))
    accepted, same = voices @ voices.T >= threshold, speakers[:, None] == speakers
    assert accepted[~same].float().mean() == pytest.approx(rate, abs=0.01)
    assert 1 - accepted[same & ~torch.eye(60, dtype=torch.bool)].float().mean() == pytest.approx(
        rate, abs=0.01
    )
