"""The default stack through HTTP, beside transformers and piper-tts on the same weights and cores.

.venv/bin/python -m tests.benchmarks.chat [--gguf FILE] [--only MEASURE ...]
"""

import argparse
import asyncio
import base64
import json
import re
import secrets
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import torch
import transformers

from omnibus_services.thinker.llama.files import REPOSITORY as THINKER
from omnibus_services.transcriber.whisper.files import REPOSITORY as TRANSCRIBER
from tests.benchmarks.listeners import Heard
from tests.benchmarks.report import heading, ms, report
from tests.benchmarks.speech import library
from tests.support.processes import Site, free_port, health, wait_until
from tests.support.sound import read_wav, words_of
from tests.support.texts import EIGHT

MEASURES = ("idle", "tokens", "reuse", "whisper", "spoken")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEW_TOKENS = 64
QUESTION = "Why is the sky blue?"


def fresh_system():
    """No earlier request began like this one, so none of its prompt is cached."""
    return {"role": "system", "content": f"{secrets.randbelow(10**6):06}. You are a helpful assistant."}


def user(content):
    return {"role": "user", "content": content}


async def timed(work):
    await asyncio.sleep(0.3)  # The other side's threads spin for a while after a run.
    started = time.perf_counter()
    result = await work if asyncio.iscoroutine(work) else work()
    return time.perf_counter() - started, result


async def together(requests):
    return await asyncio.gather(*requests)


class Bench:
    def __init__(self, site, http, flags):
        self.site, self.http, self.flags = site, http, flags
        self.stack = site.serve()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(THINKER, padding_side="left")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(THINKER, dtype=torch.float32).to(
            DEVICE
        )
        self.listener = transformers.pipeline("automatic-speech-recognition", TRANSCRIBER, device=DEVICE)

    async def post(self, route, url=None, **request):
        return (await self.http.post(f"{url or self.stack.url}/v1/{route}", **request)).raise_for_status()

    async def complete(self, messages, url=None, **fields):
        body = {"model": "smollm2", "messages": messages, "temperature": 0, **fields}
        return (await self.post("chat/completions", url, json=body)).json()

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

    def generate(self, chats, **limits):
        inputs = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = self.model.generate(**inputs.to(DEVICE), do_sample=False, **limits)
        return written[:, inputs["input_ids"].shape[1] :].tolist()

    def transcribe(self, wav):
        return self.listener(read_wav(wav)[0], generate_kwargs={"num_beams": 1})["text"].strip()

    async def idle(self):
        processes = [self.stack.system, *self.stack.system.children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        await asyncio.sleep(20)
        share = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 20
        size = sum(process.memory_info().rss for process in processes) / 1e9
        report("Idle: memory of all processes", f"{size:.2f} GB", "", "", "under 3 GB", size < 3)
        report("Idle: share of a core", f"{share:.1%}", "", "", "under 3%", share < 0.03)

    async def tokens(self):
        llama_cpp = self.llama_cpp() if self.flags.gguf else None
        for count, least in ((1, 2.3), (8, 2.2)):
            rounds = [await self.tokens_a_second(count, llama_cpp) for _ in range(self.flags.rounds + 1)]
            ours, theirs, *others = map(median, zip(*rounds[1:], strict=True))
            peer = f"{theirs:.1f}" + "".join(f"; llama.cpp {other:.1f}" for other in others)
            measure, ratio = f"Tokens a second, {count} at once", ours / theirs
            report(measure, f"{ours:.1f}", peer, f"{ratio:.2f} x", f"at least {least} x", ratio >= least)

    async def tokens_a_second(self, count, llama_cpp):
        chats = [[fresh_system(), user(f"Write a story that begins: {text}")] for text in EIGHT[:count]]

        async def served(url):
            replies = await together(
                self.complete(chat, url, max_tokens=NEW_TOKENS, ignore_eos=True) for chat in chats
            )
            assert {reply["usage"]["completion_tokens"] for reply in replies} == {NEW_TOKENS}

        sides = [
            served(None),
            lambda: self.generate(chats, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS),
        ]
        sides += [served(llama_cpp)] if llama_cpp else []
        return [count * NEW_TOKENS / (await timed(side))[0] for side in sides]

    def llama_cpp(self):
        port = free_port()
        flags = ["--port", port, "--parallel", 8, "--ctx-size", 8192, "--threads", torch.get_num_threads()]
        self.site.spawn(["llama-server", "--model", self.flags.gguf, *flags], "")
        wait_until(lambda: health(f"http://127.0.0.1:{port}") == 200)
        return f"http://127.0.0.1:{port}"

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

    async def whisper(self):
        clips = [await self.speak(text) for text in EIGHT]

        async def ours(clip):
            return (await self.post("audio/transcriptions", files={"file": clip})).json()["text"]

        async def in_turn():
            return [await ours(clip) for clip in clips]

        self.transcribe(clips[0])
        rounds = [
            [
                await timed(side)
                for side in (lambda: list(map(self.transcribe, clips)), in_turn(), together(map(ours, clips)))
            ]
            for _ in range(self.flags.rounds)
        ]
        theirs, *times = (median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
        expected, *heard = (list(map(words_of, texts)) for _, texts in rounds[0])
        for how, seconds, texts, least in zip(("one", "eight"), times, heard, (1, 1.3), strict=True):
            ratio, same = theirs / seconds, texts == expected
            result = f"{ratio:.2f} x, {'the same' if same else 'OTHER'} words"
            figures = (f"{8 / taken:.2f}" for taken in (seconds, theirs))
            report(
                f"Clips a second, {how} at once",
                *figures,
                result,
                f"at least {least} x",
                same and ratio >= least,
            )

    async def spoken(self):
        voice, rounds, gaps = library(), [], 0
        for seed in range(self.flags.rounds + 1):
            wav = await self.speak(QUESTION, seed)  # The pipeline has no cached transcript of a new seed.
            length = self.three_sentences([user(self.transcribe(wav))])

            def in_turn(wav=wav, length=length):
                (tokens,) = self.generate([[user(self.transcribe(wav))]], max_new_tokens=length)
                next(iter(voice.synthesize(self.tokenizer.decode(tokens, skip_special_tokens=True))))

            _, heard = await timed(self.answer_aloud(wav, length))
            rounds.append((heard.first_audio, (await timed(in_turn))[0]))
            gaps += heard.gaps
        ours, theirs = map(median, zip(*rounds[1:], strict=True))
        measure, ratio = f"Spoken question to first audio, an answer of {length} tokens", ours / theirs
        report(measure, ms(ours), ms(theirs), f"{ratio:.2f} x, {gaps} gaps", "at most 0.4 x", ratio <= 0.4)

    def three_sentences(self, chat):
        (tokens,) = self.generate([chat], max_new_tokens=160)
        ends = [at for at, token in enumerate(tokens, 1) if re.search("[.!?]", self.tokenizer.decode(token))]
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
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gguf", help="The thinker in float16, for llama-server on PATH.")
    asyncio.run(main(parser.parse_args()))
