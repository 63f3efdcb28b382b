"""Converses through the `openai` SDK, with a client secret. See script.py."""

import base64
import json

from caller import INSTRUCTIONS, WEATHER, run_until_done
from openai import AsyncOpenAI
from script import KEY, URL, caller, errors, run

TOOL = {
    "type": "function",
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


async def converse():
    session = {"type": "realtime", "instructions": INSTRUCTIONS, "tools": [TOOL]}
    secret = await AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY).realtime.client_secrets.create(
        session=session
    )
    client = AsyncOpenAI(
        base_url=f"{URL}/v1", api_key=secret.value, websocket_base_url=f"{URL.replace('http', 'ws')}/v1"
    )
    cities = []

    async def send():
        async for audio in caller.microphone():
            await connection.input_audio_buffer.append(audio=base64.b64encode(audio).decode())

    async def receive():
        playing = None
        async for event in connection:
            match event.type:
                case "response.output_audio.delta":
                    playing = event.item_id
                    caller.play(base64.b64decode(event.delta))
                case "response.output_audio.done":
                    caller.end_answer()
                case "input_audio_buffer.speech_started" if caller.unplayed or not caller.answer_is_complete:
                    played = round(1000 * caller.seconds_heard)
                    caller.stop_playing()
                    await connection.conversation.item.truncate(
                        item_id=playing, content_index=0, audio_end_ms=played
                    )
                case "response.done" if event.response.status == "completed":
                    for call in (item for item in event.response.output if item.type == "function_call"):
                        cities.append(json.loads(call.arguments)["city"])
                        output = {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}
                        await connection.conversation.item.create(item=output)
                        await connection.response.create()
                case "response.done" if event.response.status == "failed":
                    errors.append(event.to_json())
                case "error":
                    errors.append(event.to_json())

    async with client.realtime.connect(model="gpt-realtime") as connection:
        await run_until_done(caller.converse(), send(), receive())
    return {"cities": cities}


run(converse)
