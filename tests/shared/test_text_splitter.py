"""What holds for any input: the frame codec, the text splitter and the voice store."""

import asyncio
import secrets

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from omnibus import Audio, Client, Image, Text
from omnibus.protocol import wire
from omnibus.protocol.frames import REPLIES
from omnibus.protocol.requests.voices import fold_name
from omnibus.text import MAX_SENTENCE_CHARACTERS, TextSplitter
from omnibus.voice_store import VoiceStore
from omnibus_services.runtime.reply_channel import split_frame
from tests.support.bucket import info, values
from tests.support.fuzzing import prose
from tests.support.processes import Site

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


@given(
    arrays(st.sampled_from(["<f4", ">f4", "<i2"]), st.tuples(st.integers(1, 3), st.integers(1, 900))),
    limits,
    st.booleans(),
)
def test_audio_arrives_whole_however_it_is_laid_out_and_split(samples, limit, mono):
    samples = samples[0, ::-1] if mono else np.asfortranarray(samples)
    pieces = through_the_wire(Audio(samples=samples, sample_rate=8000), limit)
    np.testing.assert_array_equal(np.concatenate([piece.samples for piece in pieces], -1), samples)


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


def pieces_of(additions, granularity):
    splitter, pieces = TextSplitter(granularity), []
    for addition in additions:
        splitter.add(addition)
        pieces += iter(splitter.take, None)
    splitter.complete = True
    return pieces + list(iter(splitter.take, None))


@settings(max_examples=300)
@given(prose, st.integers(1, 30), st.integers(1, 9), st.sampled_from(["sentence", "clause"]))
def test_the_splitter_keeps_every_letter_in_order_in_pieces_of_bounded_size(text, times, step, granularity):
    text *= times
    for additions in ([text], [text[at : at + step] for at in range(0, len(text), step)]):
        pieces = pieces_of(additions, granularity)
        assert "".join("".join(pieces).split()) == "".join(text.split())
        assert all(0 < len(piece) <= MAX_SENTENCE_CHARACTERS for piece in pieces)


names = st.sampled_from(["Ann", " ann", "Zoë", "ZOE\u0308", "a.b", "*", ">", "声", "x" * 100])
changes = st.lists(st.tuples(names, st.none() | st.integers(1, 9000)), min_size=1, max_size=8)


def test_the_voice_store_is_a_dictionary_and_keeps_nothing_else(tmp_path):
    async def check(url, changes):
        async with Client(url, namespace := secrets.token_hex(8)) as client:
            writer, reader, expected = (
                VoiceStore(client.broker, namespace),
                VoiceStore(client.broker, namespace),
                {},
            )
            await writer.prepare()
            for number, (name, size) in enumerate(changes):
                if size:
                    expected[fold_name(name)] = (name, data := bytes([number]) * size)
                    await writer.put(info(name), data)
                else:
                    assert await writer.remove(name) == bool(expected.pop(fold_name(name), None))
                found = [await reader.read(manifest.name) for manifest in await reader.manifests()]
                assert {
                    fold_name(manifest.name): (manifest.name, data) for manifest, data in found
                } == expected
            assert await values(reader._broker, "chunk.>", reader._name.removesuffix("-voices")) == sum(
                manifest.chunks for manifest, _ in found
            )

    with Site(tmp_path, "max_payload: 4096") as site:  # so that a voice has several chunks

        @settings(max_examples=25)
        @given(changes)
        def run(changes):
            asyncio.run(check(site.nats, changes))

        run()
