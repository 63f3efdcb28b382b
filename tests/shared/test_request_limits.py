import random

import msgpack
import pytest
from pydantic import ValidationError

from omnibus import ChatRequest, OmnibusError, SpeechRequest
from omnibus.protocol import packed_limits, wire
from omnibus.protocol.requests.decoders import MAX_CODES, AudioDecoderRequest


def test_validation_stops_at_the_first_wrong_item():
    message = {"role": "user", "content": [1] * 100}
    for fields in (
        {"messages": [message] * 100},
        {"messages": [{"role": "user"}], "logit_bias": dict.fromkeys("123")},
    ):
        with pytest.raises(ValidationError) as caught:
            ChatRequest.model_validate(fields)
        assert caught.value.error_count() == 1


def test_a_list_may_state_a_limit_above_the_default():
    assert SpeechRequest(input="a", speaker_embedding=[[0.5] * 8192]).speaker_embedding == [0.5] * 8192
    codes = wire.unpack(wire.pack({"codes": [6000] * MAX_CODES}))
    assert len(AudioDecoderRequest(**codes).codes) == MAX_CODES


@pytest.mark.parametrize("single_float", [False, True])
def test_values_are_counted_past_every_packed_format(monkeypatch, single_float):
    sizes = [0, 1, 2, 3, 4, 8, 15, 16, 31, 32, 255, 256, 65_535, 65_536]
    scalars = [
        None,
        True,
        False,
        0.5,
        *(sign * 2**bits for sign in (1, -1) for bits in (0, 7, 8, 16, 32, 62)),
    ]
    for size in sizes:
        scalars += ["a" * size, b"\x91" * size, msgpack.ExtType(1, b"\x91" * size)]
    random.Random(0).shuffle(scalars)
    containers = [[[None] * size, dict.fromkeys(range(size))] for size in sizes]
    packed = msgpack.packb([scalars, containers], use_single_float=single_float)
    count = 2 + len(scalars) + 3 * len(sizes) + 3 * sum(sizes)
    monkeypatch.setattr(packed_limits, "MAX_PACKED_VALUES", count)
    packed_limits.check_limits(packed)
    monkeypatch.setattr(packed_limits, "MAX_PACKED_VALUES", count - 1)
    with pytest.raises(OmnibusError, match="keys and values"):
        packed_limits.check_limits(packed)


@pytest.mark.parametrize(
    ("packed", "words"),
    [(b"\xdc\x01\x00" * 1000, "64 deep"), (msgpack.packb({"a": "b" * 2000, "c": 1})[:-9], "one msgpack map")],
    ids=["deep", "cut short"],
)
def test_a_malformed_message_is_refused(packed, words):
    with pytest.raises(OmnibusError, match=words):
        wire.unpack(packed)


def test_a_value_that_cannot_be_packed_is_the_callers_error():
    with pytest.raises(OmnibusError, match="64 bits"):
        wire.pack({"a": 2**64})
