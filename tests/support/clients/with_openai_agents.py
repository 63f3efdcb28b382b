"""Converses through openai-agents. See script.py."""

from agents import function_tool, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimeRunner
from caller import INSTRUCTIONS, WEATHER, run_until_done
from script import KEY, SOCKET_URL, caller, errors, run

set_tracing_disabled(True)


async def converse():
    cities = []

    @function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return WEATHER

    async def send():
        async for audio in caller.microphone():
            await session.send_audio(audio)

    async def receive():
        async for event in session:
            match event.type:
                case "audio":
                    caller.play(event.audio.data)
                case "audio_end":
                    caller.end_answer()
                case "audio_interrupted":
                    caller.stop_playing()
                case "error":
                    errors.append(str(event.error))

    runner = RealtimeRunner(RealtimeAgent(name="Phone", instructions=INSTRUCTIONS, tools=[get_weather]))
    async with await runner.run(model_config={"url": SOCKET_URL, "api_key": KEY}) as session:
        await run_until_done(caller.converse(), send(), receive())
    return {"cities": cities}


run(converse)
