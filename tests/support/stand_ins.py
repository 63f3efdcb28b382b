"""Workers on the real runtime, with models that cost nothing or fail when told to."""

import argparse
import asyncio
import gc
import hashlib
import logging
import os
import re
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import uvloop

from omnibus import Audio, Client, End, Image, Text
from omnibus.protocol import wire
from omnibus.protocol.requests.speech import EXTRA_FIELDS
from omnibus_deploy import logs
from omnibus_services.runtime import admission, health, watchdog
from omnibus_services.runtime.jobs import Batched, Call, Wait
from omnibus_services.runtime.worker import Worker
from omnibus_services.spec import ModelSpec
from omnibus_services.text.words import Word, timed_words
from omnibus_services.tts.adapter import TTSAdapter
from omnibus_services.tts.stage import SpeechStage
from omnibus_services.voices.voice import TTSCapabilities

RATE = 16_000
WORD = (0.5 * np.sin(2 * np.pi * 400 * np.arange(RATE // 4) / RATE)).astype(np.float32)
PCM = np.rint(WORD * 32767).astype("<i2").tobytes()
FOR_EVER = Wait(lambda: asyncio.Event().wait())


def spin():
    while True:
        time.sleep(0.001)


FAULTS = {
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "block": threading.Event().wait,
    "spin": spin,
    "freeze": lambda: re.fullmatch("(a+)+", "a" * 60 + "b"),
}


class Tone(TTSAdapter):
    """Speaks each word as a quarter of a second of 400 Hz.

    The word `slow` takes 0.2 s, `hold` blocks while `hold_file` exists, `fail` raises, and `runaway` is cut.
    After `occupy`, the job keeps its admission slot for ever and leaves the device free. `crash` kills the
    worker. `block`, `spin` and `freeze` never return: they use no CPU, use it, and hold the GIL.
    """

    capabilities = TTSCapabilities(("plain", "Nova"), ("en",), codec_frame_rate=4, times_words=True)
    max_jobs = 64
    hold_file = None
    hang_file = None  # Once this exists, every word blocks.

    def language(self, request, voice):
        return "xx"  # In an unknown language, a number stays one word.

    def sample_rate(self, voice):
        return RATE

    def speak(self, request, voice, script, listener):
        def sound(word):
            if word.endswith("fail"):
                raise ZeroDivisionError(word)
            FAULTS.get("block" if self.hang_file and self.hang_file.exists() else word, lambda: None)()
            if word == "slow":
                logging.warning("slow word")
                time.sleep(0.2)
            if word == "hold" and self.hold_file:
                logging.warning("held word")
                while self.hold_file.exists():
                    time.sleep(0.01)
            return WORD if voice.name == "plain" else WORD / 2

        alone, cut = Batched(lambda words: [sound(words[0])], max_batch=1, stateless=True), False
        while text := (yield from script.next_sentence()):
            cut |= "runaway" in (*text.split(), request.instructions)
            for word in text.split():
                yield Audio(samples=(yield Call(alone, word)), sample_rate=RATE)
                if request.word_timestamps and self.capabilities.times_words:
                    yield timed_words([Word(f"{word} ", word)], [(0, 0.25)], elapsed=0.25)
                if word == "occupy":
                    yield FOR_EVER
        yield End(finish_reason="length" if cut else "stop")


class Untimed(Tone):
    """Leaves the times of its words to a transcriber."""

    capabilities = replace(Tone.capabilities, times_words=False)


class Mimic(Tone):
    """Takes samples and embeddings of four values, and plays back the one that it was given."""

    capabilities = TTSCapabilities(
        ("builtin",),
        ("en",),
        4,
        reference_audio=True,
        embedding_length=4,
        extra_fields=EXTRA_FIELDS,
        times_words=True,
    )

    def speak(self, request, voice, script, listener):
        given = (voice.sample or b"") + (request.ambient_sound or "").encode()
        if voice.second:
            given += voice.second.field.encode() + voice.second.sample
        digest = np.frombuffer(hashlib.sha256(given).digest(), np.uint8) / np.float32(256)
        yield Audio(samples=digest if voice.embedding is None else voice.embedding, sample_rate=RATE)
        yield End()


class Echo:
    """Answers with a digest of `blob`, then a picture, audio or text of the size asked for."""

    stage = "echo"
    max_jobs = 4

    def __init__(self):
        self.capabilities = {}

    async def accept(self, fields, next_input):
        return self.answer(fields)

    async def answer(self, fields):
        yield Text(text=hashlib.sha256(fields.get("blob", b"")).hexdigest())
        if "pixels" in fields:
            yield Image(index=0, pixels=noise(fields["pixels"], np.uint8))
        if "samples" in fields:
            yield Audio(samples=noise(fields["samples"], np.int16), sample_rate=RATE)
        for length in fields.get("texts", ()):
            yield Text(text="x" * length)
        yield End()


class Parrot:
    """A thinker that repeats the last message, with its files as text."""

    stage = "thinker"
    max_jobs = 4

    def __init__(self):
        self.capabilities = {}

    async def accept(self, fields, next_input):
        return self.answer(fields["messages"][-1]["content"])

    async def answer(self, parts):
        for part in parts:
            yield Text(
                text=part["text"] if "text" in part else part[part["type"]]["data"].decode(errors="replace")
            )
        yield End()


class Metronome:
    """Sends a steady level at 24 kHz in real time, and never ahead. Its input is `FRAME_SECONDS SECONDS`."""

    stage = "tts"
    max_jobs = 10_000

    def __init__(self):
        self.capabilities = {}

    async def accept(self, fields, next_input):
        return self.answer(*map(float, fields["input"].split()))

    async def answer(self, frame_seconds, seconds):
        frame = Audio(samples=np.full(round(24_000 * frame_seconds), 1000, np.int16), sample_rate=24_000)
        started = time.monotonic()
        for number in range(round(seconds / frame_seconds)):
            await asyncio.sleep(started + number * frame_seconds - time.monotonic())
            yield frame
        yield End()


class Blank:
    """Answers any request to its stage with one frame."""

    max_jobs = 4

    def __init__(self, stage, frame):
        self.stage, self.frame = stage, frame
        self.capabilities = {"sample_rate": RATE, "channels": 1}

    async def accept(self, fields, next_input):
        return self.answer()

    async def answer(self):
        yield self.frame
        yield End()


def everything():
    picture, sound = Image(index=0, pixels=noise((8, 8, 3), np.uint8)), Audio(samples=WORD, sample_rate=RATE)
    blanks = Blank("transcriber", Text(text="a")), Blank("vision", picture), Blank("audio-diffusion", sound)
    return [Tone(), Parrot(), *blanks]


def noise(shape, dtype):
    return np.random.default_rng(1).integers(0, 127, shape, dtype)


def faulty_piper():
    """Load real Piper, with a phonemizer that raises on the word `fail`. `occupy` is as for `Tone`."""
    from omnibus_services.text.phonemizer import Phonemizer
    from omnibus_services.tts.piper import adapter

    real, real_speak = Phonemizer.phonemize, adapter.PiperAdapter.speak

    def phonemize(self, config, texts):
        if any("fail" in text.lower() for text in texts):
            raise ZeroDivisionError
        return real(self, config, texts)

    def speak(self, request, *others):
        if request.input == "occupy":
            yield FOR_EVER
        yield from real_speak(self, request, *others)

    Phonemizer.phonemize, adapter.PiperAdapter.speak = phonemize, speak
    return adapter.load(ModelSpec("piper", "piper"))


if __name__ == "__main__":
    models = {
        "tone": Tone,
        "untimed": Untimed,
        "mimic": Mimic,
        "echo": Echo,
        "everything": everything,
        "parrot": Parrot,
        "metronome": Metronome,
        "piper": faulty_piper,
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=models)
    parser.add_argument("--nats", required=True)
    parser.add_argument("--name")
    parser.add_argument("--hold-file", type=Path)
    parser.add_argument("--namespace", default="omnibus")
    parser.add_argument("--max-jobs", type=int)
    parser.add_argument("--max-queue", type=int)
    parser.add_argument("--stall-seconds", type=float, default=wire.STALL_SECONDS)
    parser.add_argument("--hang-seconds", type=float)
    parser.add_argument("--hang-file", type=Path, help="its suffix is replaced by the process id")
    parser.add_argument("--suspended-bytes", type=int, default=admission.MAX_SUSPENDED_BYTES)
    parser.add_argument("--health-file", type=Path)
    parser.add_argument("--voice", action="append", default=[], help="one more voice for `tone`")
    parser.add_argument("--log-format", type=logs.LogFormat, default="text")
    flags = parser.parse_args()
    logs.set_up(flags.log_format)
    wire.STALL_SECONDS = flags.stall_seconds
    admission.MAX_SUSPENDED_BYTES = flags.suspended_bytes
    if flags.hang_seconds:
        watchdog.BLOCKED_SECONDS, Tone.max_call_seconds = flags.hang_seconds, 2 * flags.hang_seconds
        health.FROZEN_SECONDS = health.TOUCH_SECONDS + 2 * flags.hang_seconds
    Tone.hold_file = flags.hold_file
    Tone.hang_file = flags.hang_file and flags.hang_file.with_suffix(f".{os.getpid()}")
    Tone.capabilities = replace(Tone.capabilities, supported_speakers=("plain", "Nova", *flags.voice))
    client = Client(flags.nats, flags.namespace)
    made = models[flags.kind]()
    services = [
        (flags.name or flags.kind, SpeechStage(model, client) if isinstance(model, TTSAdapter) else model)
        for model in (made if isinstance(made, list) else [made])
    ]
    gc.freeze()
    uvloop.run(Worker(client, services, flags.max_jobs, flags.max_queue).run(flags.health_file))
