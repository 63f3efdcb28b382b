"""Converses, dictates and reads aloud through Pipecat's own classes. See script.py."""

# ruff: noqa: E402

import asyncio
import sys
from importlib.util import find_spec
from types import SimpleNamespace

from caller import INSTRUCTIONS, WEATHER, run_until_done, until
from loguru import logger
from script import KEY, LONG, SHORT, SOCKET_URL, caller, errors, run, running_around

# Pipecat imports its resampler, but does not use it when all the audio is at 24 kHz.
if not find_spec("pipecat_resampler"):
    sys.modules["pipecat_resampler"] = SimpleNamespace(Resampler=type(None), StreamResampler=type(None))
logger.configure(
    handlers=[{"sink": sys.stderr, "level": "WARNING"}, {"sink": errors.append, "level": "ERROR"}]
)

from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService
from pipecat.services.openai.tts import OpenAIRealtimeTTSService
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

SETTINGS = {"base_url": SOCKET_URL, "api_key": KEY}


class Speaker(BaseOutputTransport):
    def __init__(self):
        super().__init__(TransportParams(audio_out_enabled=True))

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_frame(self, frame):
        if isinstance(frame, frames.OutputAudioRawFrame):
            caller.play(frame.audio)
            await until(lambda: len(caller.unplayed) < caller.bytes_per_second / 5)
        return True


class Observer(FrameProcessor):
    def __init__(self):
        super().__init__()
        self.texts = []

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        match frame:
            case frames.InterruptionFrame():
                caller.stop_playing()
            case frames.TTSStoppedFrame():
                caller.end_answer()
            case frames.TranscriptionFrame() | frames.InterimTranscriptionFrame():
                self.texts.append((isinstance(frame, frames.TranscriptionFrame), frame.text))
        await self.push_frame(frame, direction)


async def run_pipeline(processors, act):
    """Give the pipeline the caller's microphone, until `act(worker)` returns."""
    worker = PipelineWorker(Pipeline(processors), params=PipelineParams(audio_in_sample_rate=24_000))
    started = asyncio.Event()
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(str(frame)))

    async def send():
        async for audio in caller.microphone():
            await worker.queue_frame(frames.InputAudioRawFrame(audio, 24_000, 1))

    runner = WorkerRunner()
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    try:
        await until(started.is_set)
        return await run_until_done(act(worker), send())
    finally:
        await worker.cancel()
        await running


async def converse():
    cities = []

    async def get_weather(params: FunctionCallParams, city: str):
        """Get the weather in a city."""
        cities.append(city)
        await params.result_callback(WEATHER)

    async def act(worker):
        await worker.queue_frame(frames.LLMRunFrame())  # This gives the service its context, and it greets.
        await until(lambda: caller.heard[0] and caller.answer_is_complete and not caller.unplayed)
        caller.heard[0].clear()
        await caller.converse()

    context = LLMContext([{"role": "system", "content": INSTRUCTIONS}], [get_weather])
    user, assistant = LLMContextAggregatorPair(context)
    await run_pipeline([user, OpenAIRealtimeLLMService(**SETTINGS), Speaker(), Observer(), assistant], act)
    return {"cities": cities}


async def dictate():
    observer = Observer()

    def act(worker):
        # By default the service commits when the pipeline's own voice detector sends this frame.
        return caller.dictate(
            observer.texts, lambda: worker.queue_frame(frames.VADUserStoppedSpeakingFrame())
        )

    return await run_pipeline([OpenAIRealtimeSTTService(**SETTINGS), observer], act)


async def read_aloud():
    async def act(worker):
        async def interrupt():
            await worker.queue_frame(frames.InterruptionFrame())
            await until(lambda: len(caller.heard) == 2)

        await worker.queue_frame(frames.TTSSpeakFrame(LONG))
        await until(lambda: caller.heard[0])
        running = await running_around(interrupt)
        await worker.queue_frame(frames.TTSSpeakFrame(SHORT))
        await until(lambda: caller.heard[1] and caller.answer_is_complete and not caller.unplayed)
        del caller.heard[0]
        return {"running": [running], "transcripts": []}

    return await run_pipeline([OpenAIRealtimeTTSService(**SETTINGS), Speaker(), Observer()], act)


run(converse, dictate, read_aloud)
