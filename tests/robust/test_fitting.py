import pytest
import torch

from robust import fitting


def train(checkpoint, die_at=None):
    torch.manual_seed(0)
    model, losses = torch.nn.Linear(16, 16), []

    def batch_loss():
        if len(losses) == die_at:
            raise KeyboardInterrupt
        x = torch.randn(64, 16)
        losses.append((model(x) - x).square().mean())
        return losses[-1]

    fitting.fit(model, batch_loss, 60, 0.1, 0, checkpoint)
    return model, losses


def test_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", 0)
    unbroken, losses = train(tmp_path / "a.pt")
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "b.pt", die_at=25)
    resumed, remaining = train(tmp_path / "b.pt")
    assert losses[-1] < losses[0] / 4
    assert len(remaining) == 35
    assert torch.equal(resumed.weight, unbroken.weight)
