import asyncio
import threading

import pytest

from omnibus import OmnibusError, SpeechRequest
from omnibus_services.runtime.jobs import Call
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.voices import reference_cache
from omnibus_services.voices.reference_cache import ReferenceCache
from omnibus_services.voices.voice import ReferenceEncoder, Voice
from tests.support.reference_audio import make_reference_audio
from tests.support.tts_internals import count_waiters

ANN, BOB, CAT = (make_reference_audio(8_000, seconds) for seconds in (1, 2, 3))


class Counter(ReferenceEncoder):
    """This encoder's features are the audio's length in seconds. It can be held up, or made to fail once."""

    sample_rate = 16_000

    def __init__(self, model="counter"):
        self.model, self.encoded, self.fails = model, [], False
        self.begun, self.may_go_on = threading.Event(), threading.Event()
        self.may_go_on.set()
        self.cache = ReferenceCache(self, Scheduler())

    def mode(self, request, voice):
        return voice.ref_text or ""

    def encode(self, samples, mode):
        return (yield Call(self._seconds, samples))

    def _seconds(self, samples):
        self.begun.set()
        self.may_go_on.wait()
        if self.fails:
            self.fails = False
            raise OmnibusError("internal", "Out of memory.")
        self.encoded.append(round(len(samples) / self.sample_rate))
        return self.encoded[-1]

    def __call__(self, file, ref_text=None):
        return self.cache.encode(SpeechRequest(input=""), Voice(sample=file, ref_text=ref_text))


async def wait_for_waiters(encoder, count):
    while count_waiters(encoder.cache) != count:
        await asyncio.sleep(0.01)


async def test_a_reference_is_encoded_once_off_the_loop_and_outlives_those_who_hang_up():
    encode = Counter()
    encode.may_go_on.clear()
    first = asyncio.create_task(encode(ANN))
    await asyncio.to_thread(encode.begun.wait)
    others = [asyncio.create_task(encode(ANN)) for _ in range(7)]
    await wait_for_waiters(encode, 8)  # This would never end if the encoding blocked the loop.
    first.cancel()
    await asyncio.wait([first])
    encode.may_go_on.set()
    assert [voice.features for voice in await asyncio.gather(*others)] == [1] * 7
    assert ((await encode(ANN)).features, encode.encoded) == (1, [1])


async def test_a_reference_that_nobody_waits_for_any_more_is_not_encoded():
    encode = Counter()
    encode.may_go_on.clear()
    first = asyncio.create_task(encode(ANN))
    await asyncio.to_thread(encode.begun.wait)
    abandoned = asyncio.create_task(encode(BOB))
    await wait_for_waiters(encode, 2)
    abandoned.cancel()
    await asyncio.wait([abandoned])
    encode.may_go_on.set()
    assert [(await voice).features for voice in (first, encode(CAT), encode(BOB))] == [1, 3, 2]
    assert encode.encoded == [1, 3, 2]


async def test_the_key_is_of_content_mode_and_model():
    encode = Counter()
    voices = [
        encode(ANN),
        encode(bytes(bytearray(ANN))),
        encode(BOB),
        encode(ANN, "Ah."),
        Counter("other")(ANN),
    ]
    keys = [(await voice).key for voice in voices]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4
    assert encode.encoded == [1, 2, 1]


async def test_a_second_recording_shares_the_cache_and_counts_in_the_key():
    encode = Counter()

    def with_second(file):
        voice = Voice(sample=ANN, second=Voice(sample=file, field="ref_audio_2"))
        return encode.cache.encode(SpeechRequest(input=""), voice)

    voices = [await voice for voice in (encode(ANN), encode(BOB), with_second(BOB), with_second(CAT))]
    assert [(voice.features, voice.second.features) for voice in voices[2:]] == [(1, 2), (1, 3)]
    assert len({voice.key for voice in voices}) == 4
    assert encode.encoded == [1, 2, 3]
    with pytest.raises(OmnibusError, match=r"ref_audio_2: .* at least 1 s"):
        await with_second(make_reference_audio(8_000, 0.5))


async def test_the_least_recently_used_reference_is_evicted(monkeypatch):
    monkeypatch.setattr(reference_cache, "CAPACITY", 2)
    encode = Counter()
    for file in (ANN, BOB, ANN, CAT, ANN, BOB):
        await encode(file)
    assert encode.encoded == [1, 2, 3, 2]


async def test_a_failure_is_not_remembered():
    encode = Counter()
    encode.fails = True
    with pytest.raises(OmnibusError, match="memory"):
        await encode(ANN)
    assert (await encode(ANN)).features == 1
