import numpy as np
import pytest

from omnibus.noise_gate import join_quiet_pieces
from tests.support.recordings import hum
from tests.support.turns import RATE, in_room


async def joined(pieces):
    """Return each piece that comes out, with the number that had gone in by then."""
    count = 0

    async def source():
        nonlocal count
        for piece in pieces:
            count += 1
            yield piece

    return [(count, piece) async for piece in join_quiet_pieces(source(), RATE, hangover=1.0)]


@pytest.mark.parametrize("size", [3200, 3201])
async def test_steady_noise_is_joined_and_a_quiet_sound_and_its_silence_go_at_once(size):
    pcm = in_room(10.55, np.ravel(hum(0.5)) / 100, 5.0)
    sent = await joined([pcm[start : start + size] for start in range(0, len(pcm), size)])
    counts = [count for count, _ in sent]
    assert b"".join(piece for _, piece in sent) == pcm
    assert len([count for count in counts if 20 < count <= 100]) == 8
    assert set(range(106, 120)) <= set(counts)


async def test_an_empty_piece_is_never_held():
    assert (await joined([bytes(3200)] * 15 + [b""] * 2))[-1] == (17, b"")


async def test_the_silence_after_a_long_piece_goes_at_once():
    quiet, long = in_room(0.1), in_room(0.5, np.ravel(hum(0.5)), 0.1)
    counts = [count for count, _ in await joined([quiet] * 30 + [long] + [quiet] * 20)]
    assert set(range(31, 40)) <= set(counts)
