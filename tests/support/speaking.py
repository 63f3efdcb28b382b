"""Speech stages in the test's own process."""

from dataclasses import dataclass

import numpy as np

from omnibus import Client, End, OmnibusError
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec


def stage_of(source, device="cpu", dtype="float32", **options):
    spec = ModelSpec("model", str(source), device, dtype, options=options)
    return family_of(spec.source).load(spec, Client())


@dataclass
class Speech:
    chunks: list
    end: End

    @property
    def samples(self):
        return np.concatenate(self.chunks)

    @property
    def frames(self):
        return self.end.usage.output_tokens


async def spoken(stage, request=(), **fields):
    *audio, end = [frame async for frame in await stage.accept(dict(request, **fields), None)]
    return Speech([frame.samples for frame in audio], end)


async def refusal(stage, request=(), **fields):
    """The field that a 400 names, and its message."""
    try:
        await spoken(stage, request, **fields)
    except OmnibusError as error:
        assert error.status == 400, error.message
        return error.param, error.message
    raise AssertionError("it was not refused")


def difference(first, second):
    return np.abs(first - second).max() if first.shape == second.shape else np.inf


def alike(first, second):
    """Two speeches, but for the rounding of sums that were taken in another order."""
    return difference(first.samples, second.samples) < 1e-4


def watch(monkeypatch, owner, name):
    """The arguments of each call from now on."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls
