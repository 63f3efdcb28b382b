"""Measures Kokoro against plain onnxruntime, many stored voices, and long texts.

.venv/bin/python -m tests.benchmarks.voices [--rounds N] [kokoro] [stored_voices] [long_text]
"""

import argparse
import asyncio
import json
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import onnxruntime
from piper.phonemize_espeak import EspeakPhonemizer

from omnibus import Client
from omnibus_services.tts.kokoro.phonemes import ipa_to_kokoro
from tests.benchmarks.listeners import Heard, listen
from tests.benchmarks.report import heading, ms, report
from tests.support import texts
from tests.support.checkpoints import kokoro as kokoro_files
from tests.support.processes import Site


async def kokoro(site, gateway, rounds):
    folder = kokoro_files.checkpoint(site.folder / "kokoro")
    site.worker(folder, "--served-model-name", "kokoro")
    session, phonemizer = onnxruntime.InferenceSession(folder / "onnx/model.onnx"), EspeakPhonemizer()
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    styles = kokoro_files.read_styles("af_heart")[:, None]

    def by_sentences(text):
        heard = Heard()
        for sentence in phonemizer.phonemize("en-us", text):
            ids = [
                vocabulary[letter]
                for letter in ipa_to_kokoro("".join(sentence), "en-us")
                if letter in vocabulary
            ]
            inputs = {
                "input_ids": [[0, *ids, 0]],
                "style": styles[len(ids) - 1],
                "speed": np.ones(1, np.float32),
            }
            heard.note(session.run(None, inputs)[0].ravel(), 24_000)
        time.sleep(1)  # Its threads spin for a while after a run.
        return heard

    by_sentences("Hello.")
    rounds = [
        (await listen(gateway.port, "kokoro", texts.PARAGRAPH), by_sentences(texts.PARAGRAPH))
        for _ in range(rounds)
    ]
    ours, peer = (median(heard.first_audio for heard in side) for side in zip(*rounds, strict=True))
    own_pace, peer_pace = (
        median(heard.took / heard.seconds for heard in side) for side in zip(*rounds, strict=True)
    )
    gaps = sum(heard.gaps for heard, _ in rounds)
    sides = f"{ms(ours)}; real-time factor {own_pace:.2f}", f"{ms(peer)}; {peer_pace:.2f}"
    met = ours <= 0.2 * peer and not gaps
    report("Kokoro's first audio", *sides, f"{ours / peer:.2f} x, {gaps} gaps", "0.2 x, no gap", met)


async def stored_voices(site, gateway):
    site.worker("voices")
    site.stand_in("mimic")
    async with Client(site.nats) as client, httpx.AsyncClient() as http:

        def add(number):
            return client.voices(
                "add", name=f"Voice {number}", consent="yes", speaker_embedding=[1, 1, 1, 1], created_at=1
            )

        async def listing():
            started = time.perf_counter()
            assert len((await http.get(f"{gateway.url}/v1/audio/voices")).json()["uploaded_voices"]) == 1000
            return time.perf_counter() - started

        for number in range(1000):
            await add(number)
        changed = median([await add(0) and await listing() for _ in range(9)])
        unchanged = median([await listing() for _ in range(9)])
    ours, worst = f"{ms(unchanged)}; after a change, {ms(changed)}", max(changed, unchanged)
    report("Listing 1,000 voices", ours, "", ms(worst), "150 ms", worst < 0.15)
    pairs = [
        [await listen(gateway.port, "mimic", "a", voice=voice) for voice in ("Voice 7", "builtin")]
        for _ in range(200)
    ]
    added = median(stored.first_audio - own.first_audio for stored, own in pairs)
    report("A cached voice adds", ms(added), "", ms(added), "3 ms", added < 0.003)


async def long_text(site, gateway):
    worker = site.worker("piper")

    async def measure(paragraphs):
        for process in (worker, gateway):
            Path(f"/proc/{process.popen.pid}/clear_refs").write_text("5")  # This resets the peak.
        took = (await listen(gateway.port, "piper", " ".join([texts.PARAGRAPH] * paragraphs))).took
        statuses = [Path(f"/proc/{process.popen.pid}/status").read_text() for process in (worker, gateway)]
        return took, sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) * 1024 / 1e6

    await measure(2)
    (short, short_peak), (long, long_peak) = await measure(3), await measure(30)
    ours = f"{long:.1f} s and {long_peak:.0f} MB; a tenth, {short:.1f} s and {short_peak:.0f} MB"
    result, met = (
        f"{long / short:.1f} x, {long_peak / short_peak:.2f} x",
        long <= 11 * short and long_peak <= 1.02 * short_peak,
    )
    report("Ten times the text: time, peak memory", ours, "", result, "11 x, the same", met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE")
    parser.add_argument("--rounds", type=int, default=3, help="of Kokoro")
    flags = parser.parse_args()
    measures = {
        "kokoro": partial(kokoro, rounds=flags.rounds),
        "stored_voices": stored_voices,
        "long_text": long_text,
    }
    for name in set(flags.measures) - set(measures):
        parser.error(f"There is no measure {name!r}.")
    heading("onnxruntime")
    for name in flags.measures or measures:
        with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
            asyncio.run(measures[name](site, site.gateway()))


if __name__ == "__main__":
    main()
