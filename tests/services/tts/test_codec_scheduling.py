"""A stateful codec serves newcomers first, does not make the host wait, and survives a full device."""

import asyncio

import numpy as np
import pytest
import torch

from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.runner.transfer import Download
from omnibus_services.runtime.jobs import Listener, run_inline_for_result
from tests.support.families import BY_NAME, NETWORKS, each_head_and_codec
from tests.support.speaking import alike, difference, synthesize, watch
from tests.support.texts import EIGHT
from tests.support.tts_internals import adapter_of, hold_until_all_arrive
from tests.support.tts_stages import fresh_stage, load_stage, tiny_checkpoint, voiced_request

KIND = BY_NAME["CustomVoice"]  # A frame is 80 ms.


class StillListener(Listener):
    """Its buffer holds what the test puts there, however long the test takes."""

    buffered_seconds = 0.0


class Streams:
    """Drives a decoder as the speech engine does."""

    def __init__(self, stage):
        self.codec = adapter_of(stage).codec
        self.decoder, self.open = StreamingDecoder(self.codec), []

    def start(self):
        self.open.append(self.decoder.open(len(self.open), CodecState(), StillListener(), 1))
        return self.open[-1]

    def start_playing(self, buffered_seconds):
        stream = self.start()
        self.step([stream])
        stream.listener.underrun_at, stream.listener.buffered_seconds = 0, buffered_seconds
        return stream

    def step(self, streams=None, ending=()):
        """Give each stream a frame, and return how many frames of audio each then has."""
        streams = streams or self.open
        for stream in streams:
            stream.add([np.full(self.codec.frame_width, len(stream.frames) % 5, np.float32)])
        for stream in ending:
            stream.end()
        self.decoder.decode_due(streams)
        return [self.take(stream) if stream.ready else 0 for stream in streams]

    def take(self, stream):
        return len(run_inline_for_result(stream.take())) // self.codec.frame_samples


def test_a_playing_stream_gives_way_to_a_newcomer_for_one_step():
    streams = Streams(fresh_stage(KIND))
    streams.start_playing(buffered_seconds=0.3)
    assert streams.step() == [0]
    newcomer = streams.start()
    assert streams.step() == [0, 1]
    newcomer.listener.underrun_at = 0
    assert streams.step() == [2, 1]


def test_newcomers_in_every_step_do_not_starve_a_playing_stream():
    streams = Streams(fresh_stage(KIND))
    streams.start_playing(buffered_seconds=0.3)
    streams.start()  # It stays a newcomer, as one does whose audio begins with silence.
    assert [streams.step() for _ in range(4)] == [[0, 1], [0, 1], [0, 1], [4, 1]]


def test_a_chunk_that_gave_way_is_decoded_before_the_buffer_is_empty():
    streams = Streams(fresh_stage(KIND))
    playing = streams.start_playing(buffered_seconds=0.6)
    streams.start()
    assert [streams.step()[0] for _ in range(5)] == [0] * 5
    playing.listener.buffered_seconds = 0.3
    assert streams.step() == [4, 1]


def test_a_newcomers_pass_is_launched_before_a_longer_one(monkeypatch):
    streams = Streams(fresh_stage(KIND))
    playing = streams.start_playing(buffered_seconds=9)
    assert [streams.step() for _ in range(3)] == [[0]] * 3
    streams.start()
    passes = watch(monkeypatch, streams.codec, "decode")
    assert streams.step(ending=[playing]) == [4, 1]
    assert [(slots.tolist(), frames.shape[1]) for slots, _, frames in passes] == [([1], 1), ([0], 4)]


def test_with_graphs_the_host_waits_only_for_newcomers_and_ended_streams(monkeypatch):
    streams = Streams(load_stage(tiny_checkpoint(KIND), graphs=True, max_batch=4, max_context=512))
    playing = streams.start_playing(buffered_seconds=0)
    passes, waits = watch(monkeypatch, streams.codec, "decode"), watch(monkeypatch, Download, "result")
    assert (streams.step(), len(passes), len(waits)) == ([0], 1, 0)
    assert (streams.step(), len(passes), len(waits)) == ([1], 1, 1)
    streams.start()
    assert streams.step() == [0, 1]
    assert streams.step(ending=[playing]) == [3, 1]


def fail_passes(monkeypatch, codec, should_fail, error):
    """Fail a pass once it has updated the codec's state. Returns the rows of each failed pass."""
    decode, failed = codec.decode, []

    def decode_and_fail(slots, starts, frames):
        audio = decode(slots, starts, frames)
        if should_fail(slots, starts):
            failed.append(len(slots))
            raise error
        return audio

    monkeypatch.setattr(codec, "decode", decode_and_fail)
    return failed


@each_head_and_codec([kind for kind in NETWORKS if kind.codec_uses_graphs])
async def test_running_out_of_memory_in_a_shared_pass_changes_no_sample(monkeypatch, kind):
    stage = fresh_stage(kind, ends=False)
    requests = [voiced_request(kind, input=EIGHT[n], seed=n, max_new_tokens=14) for n in range(3)]
    alone = [await synthesize(stage, request, initial_codec_chunk_frames=99) for request in requests]
    hold_until_all_arrive(monkeypatch, stage, len(requests))
    seen = set()

    def is_shared_and_midway(slots, starts):
        was_decoded = seen & set(slots.tolist())
        seen.update(slots.tolist())
        return len(slots) > 1 and was_decoded

    error = torch.OutOfMemoryError("CUDA out of memory.")
    failed = fail_passes(monkeypatch, adapter_of(stage).codec, is_shared_and_midway, error)
    together = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    assert failed
    assert all(map(alike, together, alone))


def test_a_stream_that_does_not_fit_alone_fails_alone(monkeypatch):
    streams = Streams(fresh_stage(KIND))
    fitting, too_large = streams.start(), streams.start()
    error = torch.OutOfMemoryError("CUDA out of memory.")
    failed = fail_passes(monkeypatch, streams.codec, lambda slots, _: 1 in slots, error)
    frame = np.ones(streams.codec.frame_width, np.float32)
    for stream in streams.open:
        stream.add([frame])
    streams.decoder.decode_due(streams.open)
    assert failed == [2, 1]
    with pytest.raises(torch.OutOfMemoryError):
        streams.take(too_large)
    alone = streams.start()
    alone.add([frame])
    streams.decoder.decode_due([alone])
    assert difference(*(run_inline_for_result(stream.take()) for stream in (fitting, alone))) < 1e-4


def test_any_other_failure_is_raised_by_take_and_is_not_retried(monkeypatch):
    streams = Streams(fresh_stage(KIND))
    streams.start(), streams.start()
    failed = fail_passes(monkeypatch, streams.codec, lambda *_: True, ValueError("It broke."))
    for stream in streams.open:
        stream.add([np.ones(streams.codec.frame_width, np.float32)])
    streams.decoder.decode_due(streams.open)
    assert failed == [2]
    for stream in streams.open:
        assert stream.ready
        with pytest.raises(ValueError, match="It broke"):
            streams.take(stream)
