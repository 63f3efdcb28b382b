import asyncio

from omnibus.protocol import wire
from omnibus_gateway.responses.reply import reply_with


async def test_a_reader_that_never_reads_is_let_go(monkeypatch, caplog):
    monkeypatch.setattr(wire, "STALL_SECONDS", 0.05)

    async def frozen_client(message=None):
        if message is None or message["type"] == "http.response.body":
            await asyncio.Event().wait()

    async def respond(reply):
        await reply.start({})
        await reply.write(b"audio")

    await asyncio.wait_for(reply_with(respond)({}, frozen_client, frozen_client), 5)
    assert [(each.message, each.fields) for each in caplog.records] == [
        ("A stream was cut", {"code": "caller_stalled"})
    ]
