"""The shared parts of a codec that decodes a sentence at a time."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d

from omnibus.errors import OmnibusError
from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.codec.segments import SegmentDecoder, WindowedVocoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.runtime.jobs import Listener, run_calls, run_inline_for_result

CPU = Placement(torch.device("cpu"), torch.float32, graphs=False)
TAPS = torch.linspace(-1, 1, 14).view(2, 1, 7)


def vocode(frames, span):
    return conv1d(frames.mT, TAPS, padding=3).mT[:, span].flatten(1)


class Codec:
    sample_rate, frame_samples = 20, 2

    def __init__(self):
        self.vocoder = WindowedVocoder(vocode, context=3, frame_rate=10, placement=CPU)

    def decode(self, frames, codec_state):
        yield from self.vocoder(frames)


def decode(frames):
    stream, chunks = SegmentDecoder(Codec()).open(0, CodecState(), Listener(), 1), []
    stream.add(list(frames))
    assert run_inline_for_result(stream.take()) is None
    stream.end()
    while stream.ready:
        chunks.append(run_inline_for_result(stream.take()))
    return chunks[:-1]


@pytest.mark.parametrize(
    ("length", "sizes"), [(1, [1]), (13, [13]), (14, [10, 4]), (53, [10, 43]), (99, [10, 40, 40, 9])]
)
def test_the_windows_join_into_one_whole_pass(length, sizes):
    frames = np.random.default_rng(0).normal(size=(length, 1)).astype(np.float32)
    chunks = decode(frames)
    assert [len(chunk) // 2 for chunk in chunks] == sizes
    whole = vocode(torch.from_numpy(frames)[None], slice(None))[0]
    np.testing.assert_allclose(np.concatenate(chunks), whole, atol=1e-6)


def test_a_segment_without_frames_and_an_overflow_are_errors():
    with pytest.raises(OmnibusError, match="no speech"):
        decode([])
    with pytest.raises(OmnibusError, match="overflowed"):
        decode(np.full((4, 1), np.inf, np.float32))


def test_only_windows_of_one_shape_share_a_batch():
    vocoder = Codec().vocoder
    short, long, longer = (next(vocoder(torch.ones(length, 1))) for length in (12, 30, 50))
    assert (long.operation, long.key) == (longer.operation, longer.key)
    assert short.key != long.key


def test_rows_are_padded_for_the_network_and_cut_for_their_streams():
    seen = {}

    def run(values, step, lengths):
        seen.update(values=values.tolist(), step=step.tolist(), lengths=lengths.tolist())
        return values + step[:, None]

    batch = PaddedBatch(run, CPU, "Step")
    jobs = [batch(length, values=torch.ones(length), step=torch.tensor(length)) for length in (2, 3)]
    calls = list(map(next, jobs))
    assert calls[0].operation is calls[1].operation
    for job, result, expected in zip(jobs, run_calls(calls, None), ([3, 3], [4, 4, 4]), strict=True):
        with pytest.raises(StopIteration) as end:
            job.send(result)
        assert end.value.value.tolist() == expected
    assert seen == {"values": [[1, 1, 0], [1, 1, 1]], "step": [2, 3], "lengths": [2, 3]}
