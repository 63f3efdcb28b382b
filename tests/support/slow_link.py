"""A TCP relay on loopback that stands for a slow network."""

import asyncio
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def slow_link(target_port, bits_per_second):
    """Yield a port that leads to the target. Each direction of a connection carries this much."""
    writers = []

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                await asyncio.sleep(8 * len(data) / bits_per_second)
                writer.write(data)
                await writer.drain()
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target_port)
        writers.extend([writer, far_writer])
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        for each in (server, *writers):
            each.close()
