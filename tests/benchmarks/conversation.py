"""The default stack's delay in a live conversation, from the last spoken sample to the first audible one.

    .venv/bin/python -m tests.benchmarks.conversation voice --peer PYTHON
    .venv/bin/python -m tests.benchmarks.conversation tenth | interruption | hour

Measured turns are sent in real time, with `server_vad` and its 500 ms of silence. The turns between them and
the playback of answers are sent faster. An answer has at most 60 tokens, or about three sentences.
"""

import argparse
import asyncio
import base64
import json
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path
from statistics import median

import httpx
import numpy as np

from omnibus_services.thinker.llama.files import REPOSITORY as THINKER
from omnibus_services.transcriber.whisper.files import REPOSITORY as TRANSCRIBER
from tests.benchmarks.caller import Caller, spoken
from tests.benchmarks.listeners import Heard
from tests.benchmarks.report import heading, ms, report
from tests.benchmarks.thinker import fresh_system, user
from tests.support.piper_library import fetch_voice_files
from tests.support.processes import ROOT, Site
from tests.support.realtime import RATE, open_call, silence
from tests.support.recordings import saved

QUESTIONS = (
    "Why is the sky blue?",
    "What is the capital of France?",
    "How do I boil an egg?",
    "Can you recommend a good book?",
    "How far away is the moon?",
    "What should I pack for a weekend in the mountains?",
    "Who wrote Romeo and Juliet?",
    "How can I sleep better at night?",
    "What is the difference between a frog and a toad?",
)
WARM_UP = "What can you help me with?"
STORY, INTERRUPTION = (
    "Tell me a long story about a dragon.",
    "No I would rather hear all about the weather in London.",
)
MAX_TOKENS, SILENCE_SECONDS = 60, 0.5
# In the long call a turn starts this often, and every few turns the first question is measured again.
TURN_SECONDS, MEASURED_EVERY = 45, 6


class Bench:
    def __init__(self, site, flags):
        self.flags, self.folder = flags, site.folder
        self.stack = site.serve()
        self.processes = {name_of(each): each for each in self.stack.system.children() if each.name() != "sh"}

    @asynccontextmanager
    async def call(self, max_tokens=MAX_TOKENS):
        """Each call has instructions of its own, so that no cache holds its questions."""
        await self.wait_until_idle()
        async with open_call(self.stack.url) as call:
            await call.update(instructions=fresh_system()["content"], max_output_tokens=max_tokens)
            yield Caller(call)

    async def wait_until_idle(self, names=None, seconds=60):
        """Return the start of the first 100 ms in which these processes use at most one tick of the clock."""
        samples, deadline = deque(maxlen=11), time.perf_counter() + seconds
        while (now := time.perf_counter()) < deadline:
            used = sum(sum(self.processes[name].cpu_times()[:2]) for name in names or self.processes)
            samples.append((now, used))
            if len(samples) == samples.maxlen and used - samples[0][1] < 0.015:
                return samples[0][0]
            await asyncio.sleep(0.01)
        return deadline

    async def play(self, caller, seconds):
        """The stack may finish what it does in the background, if that takes no longer than the playback."""
        await caller.skip(seconds)
        await self.wait_until_idle(seconds=seconds)

    async def live(self, question):
        async with self.call() as caller:
            return await caller.ask(question)

    async def recorded(self, http, wav):
        """The instructions are cached beforehand, as they are for a call and for the peer."""
        url, system = f"{self.stack.url}/v1/chat/completions", fresh_system()
        (await http.post(url, json={"messages": [system, user(".")], "max_tokens": 1})).raise_for_status()
        audio = {"data": base64.b64encode(wav).decode(), "format": "wav"}
        body = {
            "messages": [system, user([{"type": "input_audio", "input_audio": audio}])],
            "modalities": ["text", "audio"],
            "audio": {"voice": "alloy", "format": "pcm16"},
            "max_tokens": MAX_TOKENS,
            "stream": True,
        }
        await self.wait_until_idle()
        heard = Heard()
        async with http.stream("POST", url, json=body) as response:
            async for line in response.raise_for_status().aiter_lines():
                delta = json.loads(line[6:])["choices"][0]["delta"] if line.startswith("data: {") else {}
                if data := delta.get("audio", {}).get("data"):
                    heard.note(np.frombuffer(base64.b64decode(data), "<i2"), RATE)
        return heard.first_audio

    async def cascade(self, peer, path, hurry):
        await self.wait_until_idle()
        print(json.dumps([str(path), hurry]), file=peer.stdin, flush=True)
        stages = read_line(peer)
        await asyncio.sleep(0.3)  # Its threads spin for a while after a run.
        return [SILENCE_SECONDS + sum(stages), *stages]

    async def voice(self):
        path, rounds = self.folder / "asked.wav", []
        with start_peers(self.flags.peer) as peer:
            heading(read_line(peer), ("torch", "onnxruntime"))
            async with httpx.AsyncClient(timeout=None) as http:
                for question in (WARM_UP, *QUESTIONS[: self.flags.rounds]):
                    path.write_bytes(
                        saved(np.concatenate([silence(0.3), spoken(question), silence(0.1)]), RATE)
                    )
                    live, recorded = await self.live(question), await self.recorded(http, path.read_bytes())
                    hurried, plain = [await self.cascade(peer, path, hurry) for hurry in (True, False)]
                    rounds.append([live.delay, live.gaps, recorded, hurried[0], *plain])
        delays, gaps, *others = zip(*rounds[1:], strict=True)
        live, recorded, hurried, plain, *stages = map(median, (delays, *others))
        ours, theirs = spread(delays), f"{ms(plain)} (its stages {', '.join(map(ms, stages))})"
        ratio, extra = live / plain, live - recorded
        report(
            "Voice to voice", ours, theirs, f"{ratio:.2f} x, {sum(gaps)} gaps", "at most 0.4 x", ratio <= 0.4
        )
        measure = "The same, if the peers are told the language and write only one sentence"
        report(measure, ms(live), ms(hurried), f"{live / hurried:.2f} x", "", None)
        measure, theirs = "Over a recorded question", f"/v1/chat/completions: {ms(recorded)}"
        report(measure, ms(live), theirs, f"{1000 * extra:+.0f} ms", "at most 250 ms more", extra <= 0.25)

    async def tenth(self):
        """Each call asks one question first and again tenth, with the eight others between them."""
        heading("Its first turn", ("torch", "onnxruntime"))
        await self.live(WARM_UP)
        firsts, tenths = [], []
        for question in QUESTIONS[: self.flags.rounds]:
            async with self.call() as caller:
                firsts.append(answer := await caller.ask(question))
                for other in (each for each in QUESTIONS if each != question):
                    await self.play(caller, answer.seconds)
                    answer = await caller.ask(other, live=False)
                await self.play(caller, answer.seconds)
                tenths.append(await caller.ask(question))
        first, tenth = ([answer.delay for answer in answers] for answers in (firsts, tenths))
        ratio, tokens = median(tenth) / median(first), median(answer.prompt_tokens for answer in tenths)
        measure = f"The tenth turn, with a prompt of {tokens:.0f} tokens"
        report(measure, spread(tenth), spread(first), f"{ratio:.2f} x", "at most 1.2 x", ratio <= 1.2)

    async def interruption(self):
        heading("", ("torch", "onnxruntime"))
        rounds, models = [], ("whisper", "smollm2", "piper")
        for _ in range(self.flags.rounds + 1):
            async with self.call("inf") as caller:
                rounds.append(
                    await caller.interrupt(STORY, INTERRUPTION, lambda: self.wait_until_idle(models))
                )
        noticed, done, idle = np.array(rounds[1:]).T
        for event, times in ("`speech_started`", noticed), ("`response.done`", done), ("idle workers", idle):
            report(f"From the start of speech to {event}", spread(times), "", "", "", None)
        stop = np.maximum(done, idle) - noticed
        report(
            "From `speech_started` to idle workers", spread(stop), "", "", "at most 200 ms", max(stop) <= 0.2
        )

    async def hour(self):
        """The turn after each cut of the history is measured too."""
        heading("Early in the call", ("torch", "onnxruntime"))
        await self.live(WARM_UP)
        delays, after_cuts, sizes, longest, end = [], [], [], 0, 60 * self.flags.minutes
        async with self.call() as caller:
            for turn in count():
                follows_cut, caller.was_cut = caller.was_cut, False
                if turn % MEASURED_EVERY and not follows_cut:
                    answer = await caller.ask(QUESTIONS[1 + turn % (len(QUESTIONS) - 1)], live=False)
                else:
                    answer = await caller.ask(QUESTIONS[0])
                    (after_cuts if follows_cut else delays).append(answer.delay)
                longest = max(longest, answer.prompt_tokens)
                await self.play(caller, answer.seconds)
                await self.play(caller, max((turn + 1) * TURN_SECONDS - caller.seconds_sent, 1))
                sizes.append({name: each.memory_info().rss / 1e6 for name, each in self.processes.items()})
                if caller.seconds_sent >= end:
                    break
        third = max(len(delays) // 3, 1)
        early, late = delays[:third], delays[-third:]
        measure = f"The last third of {len(sizes)} turns, with up to {longest} tokens"
        report(measure, spread(late), spread(early), f"{median(late) / median(early):.2f} x", "level", None)
        if after_cuts:
            report(
                f"The turn after each of {len(after_cuts)} cuts", spread(after_cuts), "", "", "level", None
            )
        for name, last in sizes[-1].items():
            first = sizes[len(sizes) // 3][name]
            measure = f"Memory of {name} at the end, and after a third"
            report(measure, f"{last:.0f} MB", f"{first:.0f} MB", f"{last - first:+.0f} MB", "level", None)


def name_of(process):
    """Return a worker's model or service, or else the program."""
    words = process.cmdline()
    if "worker" in words:
        return words[words.index("worker") + 1]
    return "gateway" if "gateway" in words else process.name()


def start_peers(python):
    settings = [
        TRANSCRIBER,
        THINKER,
        fetch_voice_files("piper").graph,
        fresh_system()["content"],
        str(MAX_TOKENS),
    ]
    command = [python, "-m", "tests.benchmarks.cascade_server", *settings]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def read_line(peer):
    return json.loads(peer.stdout.readline() or sys.exit("The peers have stopped."))


def spread(seconds):
    return f"{ms(median(seconds))} ({1000 * min(seconds):,.0f} to {1000 * max(seconds):,.0f})"


if __name__ == "__main__":
    default_rounds = {"voice": len(QUESTIONS), "tenth": 5, "interruption": 10, "hour": None}
    parser = argparse.ArgumentParser()
    parser.add_argument("measure", choices=default_rounds)
    parser.add_argument("--peer", metavar="PYTHON", help="It has faster-whisper, piper-tts and transformers.")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--minutes", type=int, default=60)
    flags = parser.parse_args()
    flags.rounds = flags.rounds or default_rounds[flags.measure]
    if flags.measure == "voice" and not flags.peer:
        parser.error("voice needs --peer.")
    for text in (*QUESTIONS, WARM_UP, STORY, INTERRUPTION):
        spoken(text)  # No synthesis here then competes with the stack.
    with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
        asyncio.run(getattr(Bench(site, flags), flags.measure)())
