import asyncio
import re
from contextlib import asynccontextmanager

import httpx
import uvicorn

from omnibus.protocol.callers import caller
from omnibus.protocol.request_ids import PATTERN
from omnibus.transport.ports import listen
from omnibus_gateway.middleware.callers import name_callers


async def tell_caller(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": caller.get().encode()})


@asynccontextmanager
async def serving(keys):
    listener = listen("127.0.0.1", 0, "--port")
    server = uvicorn.Server(uvicorn.Config(name_callers(tell_caller, keys), lifespan="off", log_config=None))
    task = asyncio.create_task(server.serve([listener]))
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.should_exit = True
    await task


async def test_a_key_is_one_caller_on_every_gateway(http):
    async with serving(["ann", "bob"]) as one, serving(["bob", "ann"]) as other:
        ann, ann_again, bob = [
            (await http.get(url, headers={"Authorization": f"Bearer {key}"})).text
            for url, key in ((one, "ann"), (other, "ann"), (one, "bob"))
        ]
    assert ann == ann_again != bob
    assert re.fullmatch(PATTERN, ann)
    assert "ann" not in ann


async def test_with_no_keys_a_connection_is_one_caller(http):
    async with serving([]) as url, httpx.AsyncClient(verify=False) as second:
        first, again, other = [
            (await client.get(url, headers={"Authorization": f"Bearer {key}"})).text
            for client, key in ((http, "a"), (http, "b"), (second, "a"))
        ]
    assert first == again != other
    assert re.fullmatch(PATTERN, first)
