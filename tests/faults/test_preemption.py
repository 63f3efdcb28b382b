"""A paused job gives up its slot of the KV cache too, and later goes on exactly as it would have."""

import asyncio

import numpy as np
import pytest

from omnibus import Audio, Client, Text
from tests.support.checkpoints import tiny_chat
from tests.support.families import NETWORKS
from tests.support.texts import long_text
from tests.support.tts_stages import short_request, tiny_checkpoint


def serve_with_one_slot(site, checkpoint):
    (stack := site.folder / "stack.toml").write_text(f'[models.m]\nsource = "{checkpoint}"\nmax_batch = 1\n')
    site.worker("m", "--stack", stack, "--dtype", "float32")


async def alone_and_interrupted(site, stage, long, short):
    """Return the long request's frames when it runs alone, and when it pauses twice for the short one."""
    async with Client(site.nats) as client, asyncio.timeout(60):

        async def run(request):
            async with client.run(stage, "m", request) as frames:
                return [frame async for frame in frames]

        alone, interrupted = await run(long), []
        async with client.run(stage, "m", long, window=1) as frames:
            async for frame in frames:
                interrupted.append(frame)
                if len(interrupted) in (1, 8):
                    await run(short)
    assert interrupted[-1].usage.output_tokens == alone[-1].usage.output_tokens
    return alone, interrupted


async def test_a_chat_is_recomputed_with_its_penalties(site, tmp_path):
    serve_with_one_slot(site, tiny_chat.checkpoint(tmp_path / "chat"))
    long = {"messages": [{"role": "user", "content": "Count."}], "max_tokens": 200, "ignore_eos": True}
    long |= {"seed": 1, "temperature": 0.7, "frequency_penalty": 1.5, "repetition_penalty": 1.2}
    short = {"messages": [{"role": "user", "content": "Something else."}], "max_tokens": 30}
    alone, interrupted = (
        [token for frame in frames if isinstance(frame, Text) for token in frame.token_ids]
        for frames in await alone_and_interrupted(site, "thinker", long, short)
    )
    assert len(alone) == 200
    assert interrupted == alone


@pytest.mark.slow
async def test_speech_runs_on_to_the_end_of_its_segment(site):
    kind = next(iter(NETWORKS))
    serve_with_one_slot(site, tiny_checkpoint(kind, True))
    long = short_request(kind, input=long_text(1500), max_new_tokens=None)
    alone, interrupted = (
        np.concatenate([frame.samples for frame in frames if isinstance(frame, Audio)])
        for frames in await alone_and_interrupted(site, "tts", long, short_request(kind))
    )
    np.testing.assert_allclose(interrupted, alone, atol=1e-4)
