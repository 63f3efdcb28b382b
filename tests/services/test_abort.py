"""A cancelled request stops the run that it has on the CPU, so that the next request need not wait for it."""

import asyncio
import threading
from itertools import count

import pytest
from onnxruntime import InferenceSession

from omnibus import Client
from omnibus_services.engine.runner.model_runner import CPU_PREFILL_TOKENS
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support.checkpoints import tiny_chat
from tests.support.processes import wait_until
from tests.support.recordings import load_piper, said, saved
from tests.support.texts import EIGHT
from tests.support.transcribers import load_transcriber, run_transcriber


async def collect(stage, request):
    return [frame async for frame in await stage.accept(request, None)]


async def cancel_during(method, is_chosen, work):
    """Cancel `work` as the chosen run of onnxruntime begins, and check that the run is stopped."""
    real, started, errors = getattr(InferenceSession, method), threading.Event(), []

    def run(session, *arguments):
        if started.is_set() or not is_chosen({each.name for each in session.get_inputs()}):
            return real(session, *arguments)
        started.set()
        try:
            wait_until(lambda: arguments[-1].terminate, 10)
            return real(session, *arguments)
        except Exception as error:
            errors.append(str(error))
            raise

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InferenceSession, method, run)
        task = asyncio.create_task(work)
        assert await asyncio.to_thread(started.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    (error,) = errors
    assert "Exiting due to terminate flag" in error


@pytest.mark.real_weights
@pytest.mark.parametrize("fields", [{}, {"words": EIGHT[3].split()}], ids=["transcription", "alignment"])
async def test_whispers_encoder_stops(fields):
    stage, clip = load_transcriber(), said(EIGHT[3])
    before = await run_transcriber(stage, clip)
    request = {"file": saved(clip), **fields}
    await cancel_during("run", lambda inputs: "spectrogram" in inputs, collect(stage, request))
    assert (await run_transcriber(stage, clip)).segments == before.segments


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["duration_noise", "latent_noise"], ids=["encoder", "window"])
async def test_piper_stops(name):
    stage, request = load_piper(), {"input": EIGHT[3]}
    await collect(stage, request)  # This measures the voice's loudness, which every request shares.
    await cancel_during("run", lambda inputs: name in inputs, collect(stage, request))
    assert (await collect(stage, request))[-1].usage.output_tokens


async def test_a_prefill_stops_and_its_finished_passes_stay_in_the_prefix_cache(tmp_path):
    source = str(tiny_chat.checkpoint(tmp_path))
    stage, fresh = (family_of(source).load(ModelSpec("thinker", source, "cpu"), Client()) for _ in range(2))
    messages = [{"role": "user", "content": "x" * 3 * CPU_PREFILL_TOKENS}]
    request, passes = {"messages": messages, "seed": 1, "max_tokens": 8, "ignore_eos": True}, count(1)
    await cancel_during("run_with_iobinding", lambda _: next(passes) == 3, collect(stage, request))
    *frames, end = await collect(stage, request)
    *expected, cold_end = await collect(fresh, request)
    assert end.usage.cached_tokens - cold_end.usage.cached_tokens == 2 * CPU_PREFILL_TOKENS
    assert [frame.token_ids for frame in frames] == [frame.token_ids for frame in expected]
