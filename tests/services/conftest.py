import pytest

from omnibus_services.engine.loading.weights import Weights


@pytest.fixture
def break_tensor(monkeypatch):
    def reverse(tensor):
        def take(self, name):
            saved = real(self, name)
            return saved.flatten().flip(0).view_as(saved) if name == tensor else saved

        real = Weights.take
        monkeypatch.setattr(Weights, "take", take)

    return reverse
