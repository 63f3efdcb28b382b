"""The default thinker's tokens a second through HTTP, in turns with its peers on the same weights and cores.

    .venv/bin/python -m tests.benchmarks.tokens [--ctranslate2 PYTHON] [--llama-cpp SERVER GGUF]

On a GPU the peer is transformers.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import torch

from omnibus_services.thinker.llama.files import REPOSITORY
from tests.benchmarks.report import heading, report
from tests.benchmarks.thinker import DEVICE, Transformers, fresh_system, timed, user
from tests.support.processes import ROOT, Site, free_port, health, wait_until
from tests.support.texts import EIGHT

NEW_TOKENS = 64
# For each number of requests at once, this is the least ratio to the fastest peer.
TARGETS = {1: 2.3, 8: 2.2} if DEVICE == "cuda" else {1: 1.1, 8: 1.1}


# A side is a coroutine function that answers chats, and returns the number of tokens in each reply.
async def over_http(http, url, chats):
    async def complete(chat):
        body = {"messages": chat, "temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
        response = await http.post(f"{url}/v1/chat/completions", json={"model": "smollm2", **body})
        return response.raise_for_status().json()["usage"]["completion_tokens"]

    return await asyncio.gather(*map(complete, chats))


def start_llama_cpp(site, http, server, gguf):
    """Flash attention helps on some CPUs and hurts on others, so there is a server with each setting."""
    sides = []
    for flash_attention in ("on", "off"):
        port = free_port()
        flags = ["--parallel", 8, "--ctx-size", 4096, "--threads", os.cpu_count(), "--cache-ram", 0]
        site.spawn([server, "--model", gguf, "--port", port, "--flash-attn", flash_attention, *flags], "")
        wait_until(lambda url=f"http://127.0.0.1:{port}": health(url) == 200)
        sides.append(partial(over_http, http, f"http://127.0.0.1:{port}"))
    return {"llama.cpp": sides}


def start_ctranslate2(stack, python):
    command = [python, "-m", "tests.benchmarks.ctranslate2_server", REPOSITORY, str(NEW_TOKENS)]
    peer = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.enter_context(peer)

    def read():
        return json.loads(peer.stdout.readline() or sys.exit("CTranslate2 has stopped."))

    async def side(workers, chats):
        print(json.dumps([chats, min(workers, len(chats))]), file=peer.stdin, flush=True)
        return read()

    return {f"CTranslate2 {read()}": [partial(side, workers) for workers in (1, os.cpu_count())]}


def start_transformers():
    library = Transformers()

    async def side(chats):
        return list(map(len, library.generate(chats, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)))

    return {"transformers": [side]}


async def tokens_a_second(side, count):
    chats = [[fresh_system(), user(f"Write a story that begins: {text}")] for text in EIGHT[:count]]
    seconds, lengths = await timed(side(chats))
    assert lengths == [NEW_TOKENS] * count, lengths
    return count * NEW_TOKENS / seconds


async def compare(ours, peers, count, rounds):
    """A peer has a side for each of its settings, and its figure is that of the fastest."""
    speeds = {side: [] for sides in ([ours], *peers.values()) for side in sides}
    for _ in range(rounds + 1):
        for side, figures in speeds.items():
            figures.append(await tokens_a_second(side, count))
    speed = {side: median(figures[1:]) for side, figures in speeds.items()}
    best = {name: max(speed[side] for side in sides) for name, sides in peers.items()}
    ratio = speed[ours] / max(best.values()) if best else None
    report(
        f"Tokens a second, {count} at once",
        f"{speed[ours]:.1f}",
        "; ".join(f"{name}: {figure:.1f}" for name, figure in best.items()),
        f"{ratio:.2f} x" if ratio else "",
        f"at least {TARGETS[count]} x",
        ratio and ratio >= TARGETS[count],
    )


async def main(flags):
    with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site, ExitStack() as stack:
        async with httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_keepalive_connections=0)) as http:
            peers = start_transformers() if DEVICE == "cuda" else {}
            if flags.llama_cpp:
                peers |= start_llama_cpp(site, http, *flags.llama_cpp)
            if flags.ctranslate2:
                peers |= start_ctranslate2(stack, flags.ctranslate2)
            ours = partial(over_http, http, site.serve("smollm2").url)
            if DEVICE == "cuda":
                print(torch.cuda.get_device_name(), end=" with ")
            heading("Peers", ("torch", "onnxruntime"))
            for count in flags.at_once:
                await compare(ours, peers, count, flags.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--at-once", type=int, nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--ctranslate2", metavar="PYTHON", help="It has ctranslate2, torch and transformers.")
    parser.add_argument(
        "--llama-cpp", nargs=2, metavar=("SERVER", "GGUF"), help="llama-server, and the thinker in Q8_0."
    )
    asyncio.run(main(parser.parse_args()))
