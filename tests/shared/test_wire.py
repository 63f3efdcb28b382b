import random

import numpy as np
import pytest
from pydantic import ValidationError

from omnibus import Audio, OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.subjects import is_inbox, run_subject


@pytest.mark.parametrize("dtype", ["float32", ">f4", "float16", "int16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(0,), (5,), (2, 3)])
def test_a_tensor_comes_back_equal(dtype, shape):
    array = np.random.default_rng(0).uniform(0, 9, shape).astype(dtype).T
    packed = wire.pack(wire.as_map(Audio(samples=array, sample_rate=8000)))
    back = Audio.model_validate(wire.unpack(packed)).samples
    assert back.dtype.name == array.dtype.name
    np.testing.assert_array_equal(back, array)


def test_a_tensor_is_a_plain_little_endian_map():
    fields = wire.as_map(Audio(samples=np.array([[1, 2]], ">i2"), sample_rate=8000))
    assert fields["samples"] == {"dtype": "int16", "shape": [1, 2], "data": b"\x01\x00\x02\x00"}


@pytest.mark.parametrize("change", [{"dtype": "object"}, {"shape": [3]}, {"shape": [-1]}, {"data": b"abc"}])
def test_a_malformed_tensor_is_refused(change):
    with pytest.raises(ValidationError):
        Audio(samples={"dtype": "int16", "shape": [2], "data": b"abcd"} | change, sample_rate=8000)


def test_any_bytes_unpack_to_a_map_or_to_our_error():
    rng, codes = random.Random(0), set()
    for _ in range(5000):
        try:
            assert isinstance(wire.unpack(rng.choice([b"", b"\x81"]) + rng.randbytes(rng.randrange(8))), dict)
        except OmnibusError as error:
            codes.add(error.code)
    assert codes == {"invalid_request"}


@pytest.mark.parametrize("size", [1, 975, 976, 977, 1952, 5000])
def test_parts_fit_the_limit_and_join_up(size):
    packed = random.Random(size).randbytes(size)
    parts = list(wire.split(packed, 2000))
    assert b"".join(part.data for part in parts) == packed
    assert [part.last for part in parts] == [False] * (len(parts) - 1) + [True]
    assert all(len(wire.pack(wire.as_map(part))) <= 2000 for part in parts)


def test_a_name_cannot_leave_its_token_of_the_subject():
    assert run_subject("omnibus", "tts", "Qwen/Qwen3-0.6B *>é\r\n") == "omnibus.run.tts.qwen_qwen3-0_6b______"
    with pytest.raises(OmnibusError, match="256"):
        run_subject("omnibus", "tts", "x" * 5000)


@pytest.mark.parametrize("subject", ["_INBOX.a.b", "_INBOX_app.a", "_R_.x.y"])
def test_a_reply_subject_is_an_inbox(subject):
    assert is_inbox(subject)


@pytest.mark.parametrize(
    "subject",
    ["", "a._INBOX", "_R_x.y", "_INBOX.>", "_INBOX.*.a", "_INBOX..a", "_INBOX." + "a" * 2000],
    ids=lambda subject: subject[:12],
)
def test_any_other_subject_is_no_inbox(subject):
    assert not is_inbox(subject)
