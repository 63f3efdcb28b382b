"""A frame model's audio arrives in chunks, which join into what one pass of its codec gives."""

import pytest
import torch

from omnibus_services.engine.codec.segments import WindowedVocoder
from omnibus_services.runtime.jobs import Listener
from tests.support.families import NETWORKS, each_head_and_codec, each_kind, having
from tests.support.speaking import alike, difference, synthesize, watch
from tests.support.traits import Codec
from tests.support.tts_internals import adapter_of, allow_long_codec_passes
from tests.support.tts_stages import fresh_stage, voiced_request

PRIMED = having("codec_context_frames")
BY_SENTENCE = [kind for kind in NETWORKS if kind.codec is Codec.SENTENCE]


@torch.inference_mode()
def decode_from_silence(codec, frames):
    codec.conv_state.restore(0)
    return codec.decode(torch.tensor([0]), torch.tensor([0]), frames)[0].numpy()


@each_head_and_codec([kind for kind in NETWORKS if kind not in PRIMED + BY_SENTENCE])
async def test_the_chunks_of_a_stream_join_into_the_audio_of_a_single_chunk(monkeypatch, kind):
    stage, request = fresh_stage(kind, ends=False), voiced_request(kind, max_new_tokens=56)
    monkeypatch.setattr(Listener, "buffered_seconds", 0.3)  # The chunk sizes then ignore the machine's speed.
    streamed = await synthesize(stage, request)
    allow_long_codec_passes(monkeypatch, adapter_of(stage))
    whole = await synthesize(stage, request, initial_codec_chunk_frames=99)
    frame_samples = adapter_of(stage).codec.frame_samples
    assert len(streamed.chunks[0]) == kind.first_chunk_frames * frame_samples
    assert len(streamed.samples) == 56 * frame_samples
    assert len(streamed.chunks) > 2
    assert len(whole.chunks) == 1
    assert difference(streamed.samples, whole.samples) < 1e-4


@pytest.mark.parametrize("kind", BY_SENTENCE, ids=lambda kind: kind.name)
async def test_a_sentences_windows_join_into_one_pass_of_its_vocoder(monkeypatch, kind):
    stage, stream = fresh_stage(kind, ends=False), WindowedVocoder.__call__
    request = voiced_request(kind, max_new_tokens=round(2.2 * kind.frame_rate))
    streamed = await synthesize(stage, request)

    def in_one_window(vocoder, frames, *start):
        monkeypatch.setattr(vocoder, "_first", len(frames))
        return stream(vocoder, frames, *start)

    monkeypatch.setattr(WindowedVocoder, "__call__", in_one_window)
    whole = await synthesize(stage, request)
    assert (len(streamed.chunks), len(whole.chunks)) == (2, 1)
    assert difference(streamed.samples, whole.samples) < 1e-4


@each_kind(PRIMED)
async def test_the_first_chunk_is_one_frame_and_the_chunks_join_into_one_codec_pass(monkeypatch, kind):
    stage = fresh_stage(kind, ends=False)
    codec, request = adapter_of(stage).codec, voiced_request(kind, max_new_tokens=30, x_vector_only_mode=True)
    codec_calls = watch(monkeypatch, codec, "decode")
    monkeypatch.setattr(Listener, "buffered_seconds", 1.0)  # The chunk sizes then ignore the machine's speed.
    speech = await synthesize(stage, request)
    sizes = [len(chunk) // codec.frame_samples for chunk in speech.chunks]
    assert sizes[0] == 1
    assert sum(sizes) == 30
    assert max(sizes) > 1
    whole = decode_from_silence(codec, torch.cat([frames for *_, frames in codec_calls], 1))
    assert difference(speech.samples, whole) < 1e-4

    delayed = await synthesize(stage, request, initial_codec_chunk_frames=5)
    assert len(delayed.chunks[0]) == 5 * codec.frame_samples
    assert alike(delayed, speech)


@each_kind(PRIMED)
async def test_a_clones_audio_continues_the_reference_audio_and_holds_none_of_it(monkeypatch, kind):
    stage = fresh_stage(kind, ends=False)
    codec = adapter_of(stage).codec
    primings, codec_calls = watch(monkeypatch, codec, "codec_state"), watch(monkeypatch, codec, "decode")
    speech = await synthesize(stage, voiced_request(kind))
    generated = [frames for slots, _, frames in codec_calls if slots != codec.conv_state.padding_slot]
    reference = primings[0][0][-kind.codec_context_frames :].flatten(1).float()[None]
    both = decode_from_silence(codec, torch.cat([reference, *generated], 1))
    assert difference(speech.samples, both[reference.shape[1] * codec.frame_samples :]) < 1e-4
