"""How well turns are found, and what open calls cost.

    .venv/bin/python -m tests.benchmarks.turns accuracy [--sentences DIR] [--words DIR] [--noises DIR]
    .venv/bin/python -m tests.benchmarks.turns calls [--calls 100] [--seconds 20] [--room FILE]

`accuracy` runs the stage in process, and its times are in the audio, so they hold on any machine. Without
folders of recordings, Piper speaks and the noises are synthetic. `calls` starts a broker, a gateway and the
worker, and sends a room's noise to /v1/realtime in real time: steady noise, or a recording in a loop.
"""

import argparse
import asyncio
import base64
import json
import random
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import uvloop
from websockets.asyncio.client import connect

from omnibus import Client
from omnibus_services.media.audio_io import decode_mono
from omnibus_services.turns.files import local_smart_turn
from omnibus_services.turns.service import TurnService
from tests.benchmarks.report import heading, report
from tests.support import noises
from tests.support.processes import Site
from tests.support.recordings import said
from tests.support.turns import RATE, detect, halves, in_room, named, trimmed

OPENINGS = (
    "I would like to book a table",
    "Could you please send the parcel",
    "We were hoping to see the house",
    "She said that she would call you back",
    "Tell me whether the shop is open",
    "My brother has to change his flight",
    "Please remind me to water the plants",
    "Is it possible to pick up the keys",
    "The doctor asked me to come in",
    "Set the heating to twenty degrees",
)
ENDINGS = (
    "some time on Friday.",
    "before the end of the week.",
    "first thing tomorrow morning.",
    "after six this evening.",
    "if that is still possible.",
)
WORDS = (
    "Yes No Stop Wait Okay Hello What Two Six Cancel Sure Thanks Help Yeah Sorry Next Back Fine Why Enough"
)
ROOM_DB = (-75, -65, -55)
PAUSE_SECONDS = 0.3


def recordings(folder):
    files = sorted(file for file in folder.rglob("*") if file.suffix in (".wav", ".flac", ".mp3", ".ogg"))
    return [decode_mono(file.read_bytes(), "file", RATE, 600) for file in files]


def at_level(samples, db):
    return samples / samples.std() * 10 ** (db / 20)


def through_telephone(samples):
    """Return the samples at 8 kHz."""
    return np.fft.irfft(np.fft.rfft(samples), len(samples) // 2) / 2


def spread(milliseconds):
    median, ninetieth = np.percentile(milliseconds, [50, 90])
    return f"{median:.0f} ms (90th percentile {ninetieth:.0f})"


async def run_all(service, scenes, rate=RATE, rooms=ROOM_DB, **fields):
    """Each scene starts after a second of a room's noise, and a part of a frame."""
    leads = [1 + seed % 32 / 1000 for seed in range(len(scenes))]
    runs = await asyncio.gather(
        *(
            detect(
                service,
                in_room(lead, *scene, rate=rate, db=rooms[seed % len(rooms)], seed=seed),
                rate,
                **fields,
            )
            for seed, (lead, scene) in enumerate(zip(leads, scenes, strict=True))
        )
    )
    return [(1000 * lead, events) for lead, events in zip(leads, runs, strict=True)]


async def measure_pauses(service, sentences, kind):
    cuts = list(map(halves, sentences))
    runs = await run_all(service, [(first, PAUSE_SECONDS, second, 4.5) for first, second in cuts], type=kind)
    cut_short, starts, pauses, ends = 0, [], [], []
    for (first, second), (lead, events) in zip(cuts, runs, strict=True):
        gap = lead + 1000 * len(first) / RATE
        last_sample = gap + 1000 * (PAUSE_SECONDS + len(second) / RATE)
        # A recording may have longer pauses of its own, elsewhere.
        cut_short += any(gap <= end.audio_ms <= gap + 800 for end in named(events, "end"))
        starts.append(named(events, "start")[0].sent_ms - lead)
        pauses.append(named(events, "pause")[-1].sent_ms - last_sample)
        ends.append(named(events, "end")[-1].sent_ms - last_sample)
    result = f"{cut_short} of {len(cuts)}"
    report(f"`{kind}`: turns cut short by a pause of 300 ms", result, "", "", "0", not cut_short)
    report(f"`{kind}`: `end`, after the last audible sample", spread(ends), "", "", "", None)
    if kind == "semantic_vad":
        runs = await run_all(service, [(first, 1.5) for first, _ in cuts], type=kind)
        held = sum(
            any(end.audio_ms > lead + 1000 * len(first) / RATE + 1400 for end in named(events, "end"))
            for (first, _), (lead, events) in zip(cuts, runs, strict=True)
        )
        report(f"`{kind}`: half sentences still open after 1.5 s", f"{held} of {len(cuts)}", "", "", "", None)
    else:
        report("`pause`, after the last audible sample", spread(pauses), "", "", "", None)
        report(
            "`start`, after the first audible sample",
            spread(starts),
            "",
            "",
            "160 ms",
            np.median(starts) <= 160,
        )


async def measure_words(service, words):
    for name, sounds, settings in (
        ("Single words", [at_level(word, -26) for word in words], {}),
        ("The same at -50 dBFS", [at_level(word, -50) for word in words], {"rooms": (-75,)}),
        ("The same at 8 kHz", [through_telephone(at_level(word, -26)) for word in words], {"rate": 8000}),
    ):
        runs = await run_all(service, [(sound, 0.5) for sound in sounds], **settings)
        delays = [starts[0].sent_ms - lead for lead, events in runs if (starts := named(events, "start"))]
        result = f"{len(delays)} of {len(words)}, after {spread(delays)}"
        report(f"{name}: turns started", result, "", "", "", None)


async def accuracy(arguments):
    if arguments.sentences:
        sentences = recordings(arguments.sentences)
    else:
        sentences = [said(f"{opening} {ending}") for opening in OPENINGS for ending in ENDINGS]
    words = recordings(arguments.words) if arguments.words else [said(f"{word}.") for word in WORDS.split()]
    if arguments.noises:
        sounds = recordings(arguments.noises)
    else:
        sounds = [noises.noise(noises.KINDS[seed % len(noises.KINDS)], RATE, seed) for seed in range(50)]
    service = TurnService()
    for kind in ("server_vad", "semantic_vad") if local_smart_turn() else ("server_vad",):
        await measure_pauses(service, sentences, kind)
    await measure_words(service, list(map(trimmed, words)))
    runs = await run_all(service, [(sound, 0.5) for sound in sounds])
    started = sum(bool(named(events, "start")) for _, events in runs)
    report("Turns started by noise", f"{started} of {len(sounds)}", "", "", "0", not started)


async def send_noise(socket, messages, due):
    shift = random.randrange(len(messages))
    while True:
        for message in messages[shift:] + messages[:shift]:
            await asyncio.sleep(due - time.monotonic())
            await socket.send(message)
            due += 0.1


async def hold_calls(site, processes, count, seconds, room):
    sound = at_level(decode_mono(room.read_bytes(), "file", 24_000, 600), -45) if room else 5.0
    pcm = in_room(sound, rate=24_000, db=-55)
    pieces = [base64.b64encode(pcm[start : start + 4800]).decode() for start in range(0, len(pcm), 4800)]
    messages = [json.dumps({"type": "input_audio_buffer.append", "audio": piece}) for piece in pieces]
    url = f"ws://127.0.0.1:{processes['gateway'].port}/v1/realtime"
    before = {name: process.megabytes for name, process in processes.items()}
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks, Client(site.nats) as client:
        sockets = [await stack.enter_async_context(connect(url)) for _ in range(count)]
        now = time.monotonic()
        senders = [
            tasks.create_task(send_noise(socket, messages, now + 0.1 * n / count))
            for n, socket in enumerate(sockets)
        ]
        await asyncio.sleep(6)
        started = {name: process.cpu_seconds for name, process in processes.items()}
        await asyncio.sleep(seconds)
        cores = {name: (process.cpu_seconds - started[name]) / seconds for name, process in processes.items()}
        sizes = {name: (process.megabytes - before[name]) / count for name, process in processes.items()}
        (card,) = [card for card in await client.discover(1) if card.stage == "turns"]
        assert (card.load.running, card.record.requests) == (count, 0), card
        for sender in senders:
            sender.cancel()
    for measure, values, target in (("Cores", cores, 0.5 * count / 100), ("MB a call", sizes, 2)):
        parts, total = (
            ", ".join(f"{name} {value:.2f}" for name, value in values.items()),
            sum(values.values()),
        )
        report(
            f"{measure}, for {count} calls",
            f"{total:.2f} ({parts})",
            "",
            "",
            f"under {target:g}",
            total < target,
        )


def calls(arguments):
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        site.worker("assistant", "--stack", "default")  # A session needs its model, which gets no request.
        processes = {"worker": site.worker("turns"), "gateway": site.gateway(), "broker": site.broker}
        uvloop.run(hold_calls(site, processes, arguments.calls, arguments.seconds, arguments.room))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("accuracy", "calls"))
    for folder in ("--sentences", "--words", "--noises"):
        parser.add_argument(folder, type=Path, metavar="DIR")
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--room", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    heading("")
    if arguments.what == "accuracy":
        asyncio.run(accuracy(arguments))
    else:
        calls(arguments)


if __name__ == "__main__":
    main()
