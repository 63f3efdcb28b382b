"""A publisher that knows nothing of our client: NATS, msgpack and the protocol page alone."""

import asyncio
import json
from contextlib import asynccontextmanager

import msgpack

import nats


class Call:
    def __init__(self, connection, subscription):
        self._connection, self.subscription = connection, subscription
        self.control = None
        self.sizes = []

    async def frame(self, seconds=30):
        message = await self.subscription.next_msg(seconds)
        self.control = message.reply
        self.sizes.append(len(message.data))
        return msgpack.unpackb(message.data)

    async def numbered(self, seconds=30):
        async with asyncio.timeout(seconds):
            while (frame := await self.frame())["type"] == "wait":
                pass
        return frame

    async def rest(self):
        frames = [await self.numbered()]
        while frames[-1]["type"] not in ("end", "error"):
            frames.append(await self.numbered())
        return frames

    async def tell(self, **message):
        await self._connection.publish(self.control, msgpack.packb(message))


class Publisher:
    def __init__(self, connection):
        self.connection = connection

    async def call(self, target, request, inbox=None):
        inbox = inbox or self.connection.new_inbox()
        subscription = await self.connection.subscribe(inbox)
        packed = request if isinstance(request, bytes) else msgpack.packb(request)
        await self.connection.publish(f"omnibus.run.{target}", packed, inbox)
        return Call(self.connection, subscription)

    async def counts(self, *keys):
        """Return figures from the load of the broker's one worker."""
        reply = await self.connection.request("$SRV.INFO.omnibus", timeout=5)
        load = json.loads(json.loads(reply.data)["metadata"]["load"])
        return tuple(load[key] for key in keys)

    async def load(self):
        return await self.counts("running", "queued")

    async def paused_becomes(self, paused, seconds=30):
        async with asyncio.timeout(seconds):
            while await self.counts("paused") != (paused,):
                await asyncio.sleep(0.02)

    async def load_becomes(self, running, queued, seconds=30):
        async with asyncio.timeout(seconds):
            while await self.counts("running", "queued", "paused") != (running, queued, 0):
                await asyncio.sleep(0.02)


@asynccontextmanager
async def publisher(url):
    connection = await nats.connect(url)
    try:
        yield Publisher(connection)
    finally:
        await connection.close()
