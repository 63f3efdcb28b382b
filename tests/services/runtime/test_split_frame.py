"""Any frame survives being split for the broker's payload limit."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from omnibus import Audio, Image, Text
from omnibus.protocol import wire
from omnibus.protocol.frames import REPLIES
from omnibus_services.runtime.reply_channel import split_frame
from tests.support.fuzzing import SETTINGS

limits = st.integers(wire.FRAMING_BYTES + 64, 3000)


def through_the_wire(frame, limit):
    messages = [wire.pack(fields | {"seq": 2**40}) for fields in split_frame(frame, limit)]
    assert max(map(len, messages)) <= limit
    frames = [REPLIES[fields["type"]].model_validate(fields) for fields in map(wire.unpack, messages)]
    if frames[0].type != "part":
        return frames
    assert [part.last for part in frames] == [False] * (len(frames) - 1) + [True]
    whole = wire.unpack(b"".join(part.data for part in frames))
    return [REPLIES[whole["type"]].model_validate(whole)]


@SETTINGS
@given(
    arrays(st.sampled_from(["<f4", ">f4", "<i2"]), st.tuples(st.integers(1, 3), st.integers(1, 900))),
    limits,
    st.booleans(),
)
def test_audio_arrives_whole_however_it_is_laid_out_and_split(samples, limit, mono):
    samples = samples[0, ::-1] if mono else np.asfortranarray(samples)
    pieces = through_the_wire(Audio(samples=samples, sample_rate=8000), limit)
    np.testing.assert_array_equal(np.concatenate([piece.samples for piece in pieces], -1), samples)


@SETTINGS
@given(
    arrays(np.uint8, array_shapes(min_dims=3, max_dims=3, min_side=0, max_side=20)),
    st.text(),
    st.integers(0, 300),
    limits,
)
def test_any_other_frame_arrives_as_it_was_sent(pixels, text, times, limit):
    (image,) = through_the_wire(Image(index=1, pixels=pixels), limit)
    np.testing.assert_array_equal(image.pixels, pixels, strict=True)
    assert [frame.text for frame in through_the_wire(Text(text=text * times), limit)] == [text * times]
