"""An OpenAI-compatible server that stands in for a thinker elsewhere. The default one calls no tools."""

import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

from tests.support.http_server import serve_http

STORY = (
    "Once there was a baker who lived by the sea. Every morning she walked down to the water and counted the "
    "boats. One day a small green boat came in with nobody on board. She climbed inside and found a letter "
    "under the seat. It asked her to bring her bread to the island before dark. So she went home to the "
    "oven. The wind grew stronger all afternoon, and her neighbours begged her to stay. She packed it all "
    "in a basket and rowed out all the same. Nobody knows what she found there."
)


def _deltas(request):
    """Read out a tool's result, greet, call the first tool if asked about the weather, or tell the story."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        return [{"content": f"The answer is {last['content']}."}], "stop"
    if last["role"] != "user":
        return [{"content": "Hello."}], "stop"
    if "weather" in last["content"].lower():
        call = {"name": request["tools"][0]["function"]["name"], "arguments": '{"city": "London"}'}
        return [{"tool_calls": [{"index": 0, "id": "call_1", "function": call}]}], "tool_calls"
    return [{"content": f"{word} "} for word in STORY.split()], "stop"


class _Thinker(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply("application/json", json.dumps({"data": [{"id": "scripted"}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        deltas, finish_reason = _deltas(request)
        choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish_reason}]
        self._reply(
            "text/event-stream", "".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices)
        )

    def _reply(self, media_type, body):
        with suppress(ConnectionError):  # An answer is dropped if the user goes on speaking.
            self.send_response(200)
            self.send_header("Content-Type", media_type)
            self.end_headers()
            self.wfile.write(body.encode())


@contextmanager
def scripted_thinker():
    """Yield a server, with its base URL as `url` and the bodies that it got as `requests`."""
    with serve_http(_Thinker) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        yield server
