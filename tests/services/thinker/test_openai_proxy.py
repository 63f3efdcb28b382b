"""The proxy against responses that other servers send, and that a second Omnibus would not."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from omnibus import ChatRequest, OmnibusError
from omnibus.errors import SetupError
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.openai_proxy.adapter import load


class Upstream(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.key = self.headers["Authorization"]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in self.server.chunks).encode())


@pytest.fixture
def relay():
    async def relay(*chunks):
        server.chunks = chunks
        thinker = load(ModelSpec("far", f"http://127.0.0.1:{server.server_port}/v1", options={"model": "m"}))
        request = ChatRequest.parse({"messages": [{"role": "user", "content": "Hi"}]})
        return [frame async for frame in await thinker.answer(request)][:-1]

    with HTTPServer(("127.0.0.1", 0), Upstream) as server:
        relay.server = server
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield relay
        server.shutdown()


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


async def test_reasoning_in_the_text_and_calls_without_an_index_are_sorted_out(relay):
    pieces = [{"id": "a", "function": {"name": "f"}}, {"function": {"arguments": "{}"}}]
    pieces += [{"id": "b", "function": {"name": "g", "arguments": "{}"}}]
    *texts, calls = await relay(
        chunk(content="<thi"), chunk(content="nk>Hm</think> Yes <"), chunk("tool_calls", tool_calls=pieces)
    )
    assert [(frame.text, frame.reasoning) for frame in texts] == [("Yes ", "Hm"), ("<", None)]
    assert [call["function"] for call in calls.tool_calls] == [
        {"name": name, "arguments": "{}"} for name in "fg"
    ]


@pytest.mark.parametrize(
    ("last", "status", "says"),
    [
        (chunk("abort"), 500, "abort"),
        (chunk(), 500, "unfinished"),
        ({"error": {"code": 400, "message": "Too long."}}, 400, "Too long"),
        ({"error": "secret"}, 500, "See the worker's log"),
    ],
)
async def test_an_upstream_failure_is_an_error(relay, last, status, says):
    with pytest.raises(OmnibusError, match=says) as caught:
        await relay(chunk(content="Well"), last)
    assert caught.value.status == status


async def test_the_key_comes_from_the_environment_and_never_from_the_url(relay, monkeypatch):
    monkeypatch.setenv("THINKER_API_KEY", "mine")
    await relay(chunk("stop"))
    assert relay.server.key == "Bearer mine"
    with pytest.raises(SetupError, match="Take the credentials out"):
        load(ModelSpec("far", f"http://me:secret@127.0.0.1:{relay.server.server_port}/v1"))
