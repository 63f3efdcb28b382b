"""The default transcriber's speed through HTTP, in turns with faster-whisper on the same weights and cores.

    .venv/bin/python -m tests.benchmarks.transcription_speed --peer PYTHON

Both decode greedily. The peer runs in int8 and writes no timestamps, and batches the long recording.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from statistics import median

import httpx
import numpy as np

from omnibus_services.transcriber.whisper.files import REPOSITORY
from tests.benchmarks.report import heading, ms, report
from tests.benchmarks.thinker import timed
from tests.support.processes import ROOT, Site
from tests.support.recordings import said, saved
from tests.support.sound import word_error_rate
from tests.support.texts import EIGHT

RATE = 16_000
TARGETS = {"sentence": 1.2, "long": 1.1}


def sentences_of(seconds):
    """Return a text and its speech, as many sentences with pauses of 0.4 s as fit in this time."""
    texts, clips = [], []
    for text in cycle(EIGHT):
        clip = np.pad(said(text), (0, int(0.4 * RATE)))
        if sum(map(len, clips)) + len(clip) > seconds * RATE:
            break
        texts.append(text)
        clips.append(clip)
    return " ".join(texts), np.concatenate(clips)


class Bench:
    def __init__(self, http, url, peer):
        self.http, self.url, self.peer = http, url, peer

    async def ours(self, path, language):
        form = {"data": {"language": language} if language else {}, "files": {"file": path.read_bytes()}}
        response = await self.http.post(f"{self.url}/v1/audio/transcriptions", **form)
        return response.raise_for_status().json()["text"]

    async def theirs(self, path, language):
        print(json.dumps([str(path), language, path.stem == "long"]), file=self.peer.stdin, flush=True)
        return self.read()

    def read(self):
        return json.loads(self.peer.stdout.readline() or sys.exit("faster-whisper has stopped."))

    async def compare(self, title, path, text, language, rounds):
        runs = [
            [await timed(side(path, language)) for side in (self.ours, self.theirs)] for _ in range(rounds)
        ]
        ours, theirs = (median(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
        errors = [f"{word_error_rate(text, heard):.0%} word errors" for _, heard in runs[0]]
        least = TARGETS[path.stem] if language else None
        report(
            f"{title}, {'English given' if language else 'language detected'}",
            f"{ms(ours)}, {errors[0]}",
            f"{ms(theirs)}, {errors[1]}",
            f"{theirs / ours:.2f} x",
            f"at least {least} x" if least else "",
            least and theirs / ours >= least,
        )


async def main(flags, site, folder, peer):
    async with httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_keepalive_connections=0)) as http:
        bench = Bench(http, site.serve("whisper").url, peer)
        heading(f"faster-whisper {bench.read()}", ("torch", "onnxruntime"))
        for name in flags.only:
            text, samples = sentences_of(90) if name == "long" else (EIGHT[0], said(EIGHT[0]))
            (path := folder / f"{name}.wav").write_bytes(saved(samples))
            title = f"{'A recording' if name == 'long' else 'A sentence'} of {len(samples) / RATE:.0f} s"
            for side in (bench.ours, bench.theirs):  # This warms both up.
                await side(path, "en")
            for language in ("en", None):
                await bench.compare(title, path, text, language, flags.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--peer", metavar="PYTHON", required=True, help="It has faster-whisper and transformers."
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=TARGETS)
    flags = parser.parse_args()
    command = [flags.peer, "-m", "tests.benchmarks.faster_whisper_server", REPOSITORY]
    with (
        subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
        tempfile.TemporaryDirectory() as temporary,
        Site(Path(temporary)) as site,
    ):
        asyncio.run(main(flags, site, Path(temporary), peer))
