"""A phone agent with a tool. It joins a Twilio media stream to Omnibus: python phone_agent.py [URL [PORT]]

It needs the packages `openai` and `websockets`, and reads the gateway's key from OMNIBUS_API_KEY.
"""

import asyncio
import base64
import json
import os
import sys

from openai import AsyncOpenAI
from websockets.asyncio.server import serve

URL = sys.argv[1] if len(sys.argv) > 1 else "ws://127.0.0.1:8000/v1"
PORT = int(sys.argv[2]) if len(sys.argv) > 2 else 8765
MULAW = {"format": {"type": "audio/pcmu"}}  # This is the phone's own format, so nothing is converted here.
BYTES_PER_MS = 8
MARK_BYTES = 100 * BYTES_PER_MS
SESSION = {
    "type": "realtime",
    "instructions": "You answer the phone. Be brief, and look the weather up when you are asked about it.",
    "audio": {"input": MULAW, "output": MULAW},
    "tools": [
        {
            "type": "function",
            "name": "get_weather",
            "description": "Get the weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
            },
        }
    ],
}


def get_weather(city):
    return {"london": "sunny and warm", "oslo": "snowing"}.get(city.lower(), "not known for that city")


class Call:
    def __init__(self, phone, omnibus, stream_id):
        self.phone, self.omnibus, self.stream_id = phone, omnibus, stream_id
        self.item_id = None  # This is the answer that is playing.
        self.sent_ms = self.played_ms = 0

    async def listen_to_phone(self):
        async for message in self.phone:
            match json.loads(message):
                case {"event": "media", "media": {"payload": audio}}:
                    await self.omnibus.input_audio_buffer.append(audio=audio)
                case {"event": "mark", "mark": {"name": name}}:
                    item_id, ms = name.split()
                    if item_id == self.item_id:
                        self.played_ms = int(ms)
                case {"event": "stop"}:
                    return

    async def listen_to_omnibus(self):
        async for event in self.omnibus:
            match event.type:
                case "response.output_audio.delta":
                    await self.play(event.item_id, base64.b64decode(event.delta))
                case "input_audio_buffer.speech_started":
                    await self.interrupt()
                case "response.done" if event.response.status == "completed":
                    await self.run_tools(
                        [item for item in event.response.output if item.type == "function_call"]
                    )
                case "response.done" if event.response.status == "failed":
                    print("Error:", event.response.status_details.error, file=sys.stderr)
                case "error":
                    print("Error:", event.error.message, file=sys.stderr)

    async def play(self, item_id, audio):
        """Follow each piece with a mark, which the phone sends back when it has played that far."""
        if item_id != self.item_id:
            self.item_id, self.sent_ms, self.played_ms = item_id, 0, 0
        for start in range(0, len(audio), MARK_BYTES):
            piece = audio[start : start + MARK_BYTES]
            self.sent_ms += len(piece) / BYTES_PER_MS
            await self.send("media", media={"payload": base64.b64encode(piece).decode()})
            await self.send("mark", mark={"name": f"{item_id} {int(self.sent_ms)}"})

    async def interrupt(self):
        """Stop the answer, and have the history keep only the part that the caller heard."""
        item_id, self.item_id = self.item_id, None
        if item_id and self.played_ms < int(self.sent_ms):
            await self.send("clear")
            await self.omnibus.conversation.item.truncate(
                item_id=item_id, content_index=0, audio_end_ms=self.played_ms
            )

    async def run_tools(self, calls):
        for call in calls:
            try:
                output = get_weather(**json.loads(call.arguments))
            except (ValueError, TypeError, AttributeError) as error:  # A model can get the arguments wrong.
                output = f"Bad arguments: {error}"
            item = {"type": "function_call_output", "call_id": call.call_id, "output": output}
            await self.omnibus.conversation.item.create(item=item)
        if calls:
            await self.omnibus.response.create()

    async def send(self, event, **fields):
        await self.phone.send(json.dumps({"event": event, "streamSid": self.stream_id, **fields}))


async def answer(phone):
    while (start := json.loads(await phone.recv()))["event"] != "start":
        pass
    async with client.realtime.connect(model="gpt-realtime") as omnibus:
        await omnibus.session.update(session=SESSION)
        call = Call(phone, omnibus, start["streamSid"])
        sides = [asyncio.create_task(call.listen_to_phone()), asyncio.create_task(call.listen_to_omnibus())]
        ended, going = await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
        for side in going:
            side.cancel()
        for side in ended:
            side.result()


async def main():
    async with serve(answer, "127.0.0.1", PORT) as server:
        print(f"Taking calls at ws://127.0.0.1:{PORT}", flush=True)
        await server.serve_forever()


client = AsyncOpenAI(websocket_base_url=URL, api_key=os.environ.get("OMNIBUS_API_KEY", "unused"))
asyncio.run(main())
