"""Calls a speech stage in the test's own process, and compares what it returns."""

from dataclasses import dataclass

import numpy as np

from omnibus import End, OmnibusError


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


async def synthesize(stage, request=(), **fields):
    *audio, end = [frame async for frame in await stage.accept(dict(request, **fields), None)]
    return Speech([frame.samples for frame in audio], end)


async def expect_refusal(stage, request=(), **fields):
    """Return the field that the stage's 400 names, and its message."""
    try:
        await synthesize(stage, request, **fields)
    except OmnibusError as error:
        assert error.status == 400, error.message
        return error.param, error.message
    raise AssertionError("The request was not refused.")


def difference(first, second):
    return np.abs(first - second).max() if first.shape == second.shape else np.inf


def alike(first, second):
    """Return whether two speeches differ only by the rounding of sums taken in another order."""
    return difference(first.samples, second.samples) < 1e-4


def watch(monkeypatch, owner, name):
    """Return a list that collects the arguments of each call from now on."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls
