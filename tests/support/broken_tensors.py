"""Breaks one tensor of a checkpoint as it loads, to show that a comparison depends on that tensor."""

from omnibus_services.engine.loading.weights import Weights


def reverse_tensor(monkeypatch, tensor):
    """Reverse the values of the named tensor in every model that loads from now on."""
    real = Weights.take

    def take(self, name):
        saved = real(self, name)
        return saved.flatten().flip(0).view_as(saved) if name == tensor else saved

    monkeypatch.setattr(Weights, "take", take)
