import asyncio
import signal

import pytest

from omnibus import Client
from tests.support.checkpoints import tiny_chat
from tests.support.processes import wait_until

STACK = """
[models.piper]
source = "piper"
[models.chat]
source = "chat"
[pipelines.talk]
thinker = "chat"
tts = "piper"
"""


@pytest.mark.slow
@pytest.mark.real_weights
async def test_stopping_serve_finishes_a_chat_that_has_yet_to_call_its_speech_model(site, http, tmp_path):
    (tmp_path / "stack.toml").write_text(STACK.replace('source = "chat"', f'source = "{tmp_path}/chat"'))
    tiny_chat.checkpoint(tmp_path / "chat")
    stack = site.serve("stack.toml")
    (thinker,) = [child for child in stack.system.children() if "chat" in child.cmdline()]
    body = {"model": "talk", "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 20}
    body |= {"modalities": ["text", "audio"], "seed": 1}
    url = f"{stack.url}/v1/chat/completions"
    assert (await http.post(url, json=body)).json()["choices"][0]["message"]["content"].strip()

    thinker.suspend()
    chat = asyncio.create_task(http.post(url, json=body))
    async with Client(stack.nats) as client, asyncio.timeout(10):
        while not any(card.name == "talk" and card.load.running for card in await client.discover()):
            pass
    stack.signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in stack.output)
    await asyncio.sleep(1)  # An idle worker that was told to stop would have left by now.
    thinker.resume()
    assert (await chat).status_code == 200
    assert await asyncio.to_thread(stack.popen.wait, 30) == 0
