"""Every use that the TTS tests make of a private attribute, so that a refactor breaks only this module."""

import math
from dataclasses import replace

import numpy as np
import torch

from omnibus import SpeechRequest
from omnibus_services.runtime.jobs import Listener, run_inline_for_result
from omnibus_services.voices.voice import Voice
from tests.support.engines import core_of, forget_prefixes
from tests.support.processes import wait_until


def adapter_of(stage):
    return stage._adapter


def model_of(adapter):
    return core_of(adapter.engine)._model


def tokenizer_of(adapter):
    return adapter._tokenizer


def runners_of(adapter):
    """Return the prefill runner, the decode runner and the codec's decoder."""
    core = core_of(adapter.engine)
    return core._prefill_runner, core._decode_runner, adapter.engine._decoder


def graph_runners_of(runner):
    """Return a runner's `CudaGraphRunner`s, by chunk size for a codec."""
    return runner._graphs if isinstance(runner._graphs, dict) else {None: runner._graphs}


def captured_graphs_of(graph_runner):
    return [graph for graph, _ in graph_runner._graphs.values()]


def count_waiters(reference_cache):
    return sum(encoding.waiters for encoding in reference_cache._pending.values())


def clear_caches(adapter):
    """Forget the cached prefixes and openings, and hand out the pages from the first again."""
    forget_prefixes(adapter.engine)
    adapter._opening_cache.clear()


def allow_long_codec_passes(monkeypatch, adapter):
    """Lift the limit of eight frames a pass that a stateful codec has on a CPU."""
    decoder = adapter.engine._decoder
    monkeypatch.setattr(decoder, "chunk_sizes", [2**n for n in range(8)], raising=False)
    monkeypatch.setattr(decoder, "max_frames", 512, raising=False)


def decode_sentence(adapter, frames, codec_state=None):
    """Return the samples that a codec of whole sentences makes of `frames`, by default without a voice."""
    if not codec_state:
        voice = Voice(next(iter(adapter.capabilities.supported_speakers), None))
        codec_state = replace(adapter.utterance(SpeechRequest(input="Hi."), voice, "Hi.").codec_state, seed=1)
    stream, chunks = adapter.engine._decoder.open(0, codec_state, Listener(), 1), []
    stream.add(list(np.asarray(frames, np.float32)))
    stream.end()
    while (chunk := run_inline_for_result(stream.take())) is not None:
        chunks.append(chunk)
    return torch.from_numpy(np.concatenate(chunks))


def hold_until_all_arrive(monkeypatch, stage, count, model=None):
    """Start no request until `count` are scheduled, and then let each join the batch of those before it.

    The machine's speed then has no say in which requests share a decode step. `model` is the first that a
    request runs, if that is not the speech model.
    """
    model, begun = model or model_of(stage._adapter), []
    real = model.begin

    def begin(slot):
        wait_until(lambda: begun or len(stage._scheduler._tasks) == count)
        begun.append(real(slot))

    monkeypatch.setattr(model, "begin", begin)
    monkeypatch.setattr(Listener, "add_audio", lambda self, _: setattr(self, "underrun_at", math.inf))
    monkeypatch.setattr(Listener, "buffered_seconds", 0)
