"""Gathers the frames that all streams have waiting, and runs the VAD over them together."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from omnibus.encoders import Samples
from omnibus_services.engine.vad import VadStream, load_batch_vad, score_batch
from omnibus_services.runtime.metrics import batch_sizes
from omnibus_services.runtime.watchdog import watch_call

# A batch costs several pieces of audio, whatever its size. So the next one waits this long for each
# further stream in this one, which makes batches grow under load and never delays a lone call.
_SECONDS_PER_STREAM, _MAX_INTERVAL_SECONDS = 0.003, 0.025
_MAX_CALL_SECONDS = 60


class VadBatcher:
    """`Scheduler` looks at every job at each step, which is too slow for thousands of steps a second."""

    def __init__(self) -> None:
        load_batch_vad()
        self._thread = ThreadPoolExecutor(1, "vad")
        self._waiting: list[tuple[VadStream, Samples, asyncio.Future[list[float]]]] = []
        self._task: asyncio.Task[None] | None = None

    async def score(self, stream: VadStream, frames: Samples) -> list[float]:
        """Return the probability of speech in each of a stream's next frames."""
        result: asyncio.Future[list[float]] = asyncio.get_running_loop().create_future()
        self._waiting.append((stream, frames, result))
        self._task = self._task or asyncio.create_task(self._run_batches())
        return await result

    async def _run_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            next_at = loop.time() + min((len(self._waiting) - 1) * _SECONDS_PER_STREAM, _MAX_INTERVAL_SECONDS)
            (streams, frames, results), self._waiting = zip(*self._waiting, strict=True), []
            if sizes := batch_sizes.get():
                sizes.observe(len(streams))
            try:
                scores = await loop.run_in_executor(self._thread, _score, streams, frames)
            except Exception as error:
                for result in results:
                    if not result.done():
                        result.set_exception(error)
            else:
                for result, probabilities in zip(results, scores, strict=True):
                    if not result.done():
                        result.set_result(probabilities)
            await asyncio.sleep(next_at - loop.time())
        self._task = None


def _score(streams: tuple[VadStream, ...], frames: tuple[Samples, ...]) -> list[list[float]]:
    with watch_call(_MAX_CALL_SECONDS):
        return score_batch(streams, frames)
