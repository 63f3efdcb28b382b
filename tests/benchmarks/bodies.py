"""What the costliest requests take in memory, and how long they hold up each event loop.

python -m tests.benchmarks.bodies [WORDS OF A CASE'S NAME]
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import nats
from tests.support.costly_bodies import CASES, chat_stack, peak_memory, prepare


async def longest_wait(probe, done):
    longest = 0.0
    while not done.done():
        started = time.perf_counter()
        await probe()
        longest = max(longest, time.perf_counter() - started)
        await asyncio.sleep(0.005)
    return longest


async def measure(site, cases):
    broker = await nats.connect(site.nats)
    pongs = await broker.subscribe(inbox := broker.new_inbox())
    await broker.publish("$SRV.PING.omnibus", reply=inbox)
    await asyncio.sleep(1)
    services = pongs.pending_msgs
    for _ in range(services):
        await pongs.next_msg()

    async def ping_workers():
        await broker.publish("$SRV.PING.omnibus", reply=inbox)
        for _ in range(services):
            await pongs.next_msg(600)

    async def ask_gateway():
        reader, writer = await asyncio.open_connection("127.0.0.1", site.front.port)
        # A path with no route is answered at once, while /health waits for the workers.
        writer.write(b"GET /nothing HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await reader.readline()
        writer.close()

    print("| Request | Size | Peak memory | Over its size | In | Gateway's wait | Workers' wait | Took |")
    print("|---" * 8 + "|")
    for case in cases:
        size, send = prepare(site, case)
        with peak_memory(site.parts) as growth:
            started, sent = time.perf_counter(), asyncio.create_task(send())
            waits = await asyncio.gather(longest_wait(ask_gateway, sent), longest_wait(ping_workers, sent))
        await sent
        peak, part = max((peak, part) for part, peak in growth.items())
        times = " | ".join(f"{seconds * 1000:,.0f} ms" for seconds in (*waits, time.perf_counter() - started))
        print(
            f"| {case} | {size / 1e6:.2f} MB | {peak / 1e6:.0f} MB | {peak / size:.1f} | {part} | {times} |",
            flush=True,
        )
    await broker.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chat_stack(Path(folder)) as site:
        asyncio.run(measure(site, [case for case in CASES if " ".join(sys.argv[1:]) in case]))
