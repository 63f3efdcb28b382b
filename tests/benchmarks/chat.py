"""How soon the default stack answers in a conversation: in a later turn, and aloud to a spoken question.

.venv/bin/python -m tests.benchmarks.chat [--only MEASURE ...]
"""

import argparse
import asyncio
import base64
import json
import re
import tempfile
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import torch
import transformers

from omnibus_services.transcriber.whisper.files import REPOSITORY as TRANSCRIBER
from tests.benchmarks.listeners import Heard
from tests.benchmarks.report import heading, ms, report
from tests.benchmarks.speech import library
from tests.benchmarks.thinker import DEVICE, Transformers, fresh_system, timed, user
from tests.support.processes import Site
from tests.support.sound import read_wav
from tests.support.texts import EIGHT

MEASURES = ("reuse", "spoken")
QUESTION = "Why is the sky blue?"


class Bench:
    def __init__(self, site, http, flags):
        self.http, self.flags = http, flags
        self.stack = site.serve()
        self.thinker = Transformers()
        self.listener = transformers.pipeline("automatic-speech-recognition", TRANSCRIBER, device=DEVICE)

    async def post(self, route, **request):
        return (await self.http.post(f"{self.stack.url}/v1/{route}", **request)).raise_for_status()

    async def complete(self, messages, **fields):
        body = {"model": "smollm2", "messages": messages, "temperature": 0, **fields}
        return (await self.post("chat/completions", json=body)).json()

    async def deltas(self, messages, **fields):
        body = {"messages": messages, "temperature": 0, "stream": True, **fields}
        async with self.http.stream("POST", f"{self.stack.url}/v1/chat/completions", json=body) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))["choices"][0]["delta"]

    async def speak(self, text, seed=1):
        return (
            await self.post("audio/speech", json={"input": text, "sample_rate": 16_000, "seed": seed})
        ).content

    def transcribe(self, wav):
        return self.listener(read_wav(wav)[0], generate_kwargs={"num_beams": 1})["text"].strip()

    async def reuse(self):
        async def first_token(messages):
            async for delta in self.deltas(messages, model="smollm2", max_tokens=1):
                if delta.get("content"):
                    return

        rounds = []
        for _ in range(self.flags.rounds):
            chat = [fresh_system()]
            for text in EIGHT[:4]:
                chat.append(user(f"Write a long story that begins: {text}"))
                reply = await self.complete(chat, max_tokens=117)
                chat.append(reply["choices"][0]["message"])
            chat.append(user("Which of these stories do you like best, and why?"))
            rounds.append(
                [(await timed(first_token(messages)))[0] for messages in (chat, [fresh_system(), *chat[1:]])]
            )
        reused, cold = map(median, zip(*rounds, strict=True))
        measure = f"First token of a fifth turn, after {reply['usage']['total_tokens']} tokens"
        ratio = reused / cold
        report(
            measure,
            ms(reused),
            f"without reuse {ms(cold)}",
            f"{ratio:.2f} x",
            "at most 0.25 x",
            ratio <= 0.25,
        )

    async def spoken(self):
        voice, rounds, gaps = library(), [], 0
        for seed in range(self.flags.rounds + 1):
            wav = await self.speak(QUESTION, seed)  # The pipeline has no cached transcript of a new seed.
            length = self.three_sentences([user(self.transcribe(wav))])

            def in_turn(wav=wav, length=length):
                (tokens,) = self.thinker.generate([[user(self.transcribe(wav))]], max_new_tokens=length)
                next(iter(voice.synthesize(self.thinker.tokenizer.decode(tokens, skip_special_tokens=True))))

            _, heard = await timed(self.answer_aloud(wav, length))
            rounds.append((heard.first_audio, (await timed(in_turn))[0]))
            gaps += heard.gaps
        ours, theirs = map(median, zip(*rounds[1:], strict=True))
        measure, ratio = f"Spoken question to first audio, an answer of {length} tokens", ours / theirs
        report(measure, ms(ours), ms(theirs), f"{ratio:.2f} x, {gaps} gaps", "at most 0.4 x", ratio <= 0.4)

    def three_sentences(self, chat):
        (tokens,) = self.thinker.generate([chat], max_new_tokens=160)
        ends = [
            at
            for at, token in enumerate(tokens, 1)
            if re.search("[.!?]", self.thinker.tokenizer.decode(token))
        ]
        return ends[2]

    async def answer_aloud(self, wav, length):
        part = {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"},
        }
        spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
        heard = Heard()
        async for delta in self.deltas([user([part])], max_tokens=length, **spoken):
            if data := delta.get("audio", {}).get("data"):
                heard.note(np.frombuffer(base64.b64decode(data), "<i2"), 24_000)
        return heard


async def main(flags):
    with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
        async with httpx.AsyncClient(timeout=None) as http:
            bench = Bench(site, http, flags)
            if DEVICE == "cuda":
                print(torch.cuda.get_device_name(), end=" with ")
            heading("Peer", ("torch", "transformers", "piper-tts"))
            for name in flags.only:
                await getattr(bench, name)()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--rounds", type=int, default=5)
    asyncio.run(main(parser.parse_args()))
