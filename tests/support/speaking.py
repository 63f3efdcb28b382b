"""Speech stages in the test's own process."""

import math
from dataclasses import dataclass, replace
from importlib import import_module
from unittest.mock import patch

import numpy as np
import torch

from omnibus import Client, End, OmnibusError, SpeechRequest
from omnibus_services.engine.loading.device import Placement, choose_placement
from omnibus_services.registry import family_of
from omnibus_services.runtime.jobs import Listener
from omnibus_services.spec import ModelSpec
from omnibus_services.tts import frame_loader
from omnibus_services.voices.voice import Voice
from tests.parity.recorded import CASES, FILE, STRIDE
from tests.support.processes import wait_until


def load_stage(source, device="cpu", dtype="float32", **options):
    spec = ModelSpec("model", str(source), device, dtype, options=options)
    return family_of(spec.source).load(spec, Client())


def on_meta(folder, graphs, **options):
    """An adapter on the device where any look at a value raises, and so does a tensor from the host."""
    family, placement = family_of(str(folder)), Placement(torch.device("meta"), torch.bfloat16, graphs)
    with patch.object(
        module := import_module(f"{family.package}.adapter"), "load_frame_adapter", lambda kind, *_: kind
    ):
        kind = module.load(ModelSpec("model", str(folder)))
    return kind("model", folder, placement, family.options(**options))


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
    """The field that a 400 names, and its message."""
    try:
        await synthesize(stage, request, **fields)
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


def with_graphs(monkeypatch):
    monkeypatch.setattr(
        frame_loader,
        "choose_placement",
        lambda *given, **more: replace(choose_placement(*given, **more), graphs=True),
    )


def hold_until_all_have_come(monkeypatch, stage, count):
    """So that the machine's speed does not decide who shares a step: each newcomer joins those before it."""
    model, begun = stage._adapter.engine._model, []
    real = model.begin

    def begin(slot):
        wait_until(lambda: begun or len(stage._scheduler._tasks) == count)
        begun.append(real(slot))

    monkeypatch.setattr(model, "begin", begin)
    monkeypatch.setattr(Listener, "add_audio", lambda self, _: setattr(self, "underrun_at", math.inf))
    monkeypatch.setattr(Listener, "buffered_seconds", 0)


async def off_the_recording(stage, case):
    return difference((await synthesize(stage, CASES[case][1])).samples[::STRIDE], np.load(FILE)[case])


def prompt_of(stage, request=(), **fields):
    """What stands at each position of its first segment."""
    request = SpeechRequest(**dict(request, **fields))
    voice = Voice(next(iter(stage.capabilities["supported_speakers"]), None), ref_text=request.ref_text)
    return stage._adapter.utterance(request, voice, request.input, torch.Generator()).keys
