"""A speech family's first audio of four sentences, and one request beside its reference implementation.

    .venv/bin/python -m tests.benchmarks.sentences KIND ... [--peer PYTHON]

The weights are random and of the real widths, with a four-layer backbone. Both sides run on the CPU, in
process. PYTHON is that of an environment in which the kind's `library.py` runs.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from omnibus import Audio
from tests.benchmarks.report import heading, report
from tests.parity.recorded import run_reference_library
from tests.support.families import BY_NAME
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import load_stage, voice_fields

SENTENCES = (
    "The kettle is on the stove.",
    "Our train leaves at noon.",
    "She found the missing key.",
    "It may rain again tonight.",
)
BYTES_PER_SECOND = 15


def make_request(kind, text, voice):
    fields = voice_fields(kind, voice) if kind.reference_rate or kind.voices else {}
    return {"input": text, "seed": 1} | fields


def stop_as_a_trained_model_would(adapter, kind):
    """Random weights never stop, so each segment is cut where its text would end."""
    build = adapter.utterance

    def utterance(request, voice, text):
        frames = round(len(text.encode()) / BYTES_PER_SECOND * kind.frame_rate)
        return replace(build(request, voice, text), limit=frames)

    adapter.utterance = utterance


async def timed(stage, request):
    """Return the seconds to the first audio and to the end, and the seconds of audio."""
    started, first = time.perf_counter(), None
    async for frame in await stage.accept(request, None):
        if isinstance(frame, Audio):
            first = first or time.perf_counter() - started
    return first, time.perf_counter() - started, frame.usage.audio_seconds


async def bench(kind, folder, flags):
    checkpoint = kind.build(folder, size="cut", ends=False)
    stage = load_stage(checkpoint, dtype="auto", max_batch=2)
    warm_up = make_request(kind, "Hi.", 0) | {"max_new_tokens": 4}
    # It has a voice that is not yet cached, since the reference implementation caches none.
    single = make_request(kind, SENTENCES[0], 1) | {"max_new_tokens": round(flags.seconds * kind.frame_rate)}
    await timed(stage, warm_up)
    _, ours, our_audio = await timed(stage, single)
    if flags.first_audio:
        stop_as_a_trained_model_would(adapter_of(stage), kind)
        first, whole, audio = await timed(stage, make_request(kind, " ".join(SENTENCES), 0))
        measure, ratio = f"{kind.name}: first audio of four sentences, {audio:.1f} s", first / whole
        report(
            measure, f"{first:.2f} s", f"all of it: {whole:.1f} s", f"{ratio:.2f} x", "0.35 x", ratio <= 0.35
        )
    del stage
    gc.collect()
    if flags.peer:
        sounds, seconds, _ = run_reference_library(
            flags.peer, kind.library, checkpoint, [[warm_up], [single]]
        )
        their_audio = len(sounds[1]) / kind.sample_rate
        assert abs(their_audio / our_audio - 1) < 0.1, (our_audio, their_audio)
        ratio = (our_audio / ours) / (their_audio / seconds[1])
        measure = f"{kind.name}: one request, {our_audio:.1f} s"
        report(measure, f"{ours:.2f} s", f"{seconds[1]:.2f} s", f"{ratio:.2f} x", "1.0 x", ratio >= 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="+", choices=BY_NAME)
    parser.add_argument("--peer")
    parser.add_argument("--seconds", type=float, default=3.2, help="of the one request")
    parser.add_argument("--first-audio", action=argparse.BooleanOptionalAction, default=True)
    flags = parser.parse_args()
    heading("Against", ("torch", "transformers"))
    for name in flags.kinds:
        with tempfile.TemporaryDirectory() as temporary:
            asyncio.run(bench(BY_NAME[name], Path(temporary), flags))
