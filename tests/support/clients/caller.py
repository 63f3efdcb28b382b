"""A scripted person with a microphone and a speaker, both of which run in real time.

The real clients' environment runs this too, so it imports only the standard library.
"""

import asyncio
import time

INSTRUCTIONS = "You answer the phone."
WEATHER = "sunny and warm"
_TICK_SECONDS = 0.02


async def until(condition, seconds=90):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


class Caller:
    def __init__(self, recordings, silence=b"\0\0", rate=24_000):
        """The recordings are bare samples, and `silence` is one silent sample of their format."""
        self.recordings = recordings
        self.bytes_per_second = rate * len(silence)
        self._quiet = silence * round(rate * _TICK_SECONDS)
        self.unsaid = bytearray()
        self.unplayed = bytearray()
        self.heard = [bytearray()]  # Each interruption of an answer starts a new entry.
        self.answer_is_complete = True

    async def microphone(self):
        """Yield audio without end, and play as much from the speaker."""
        size, due = len(self._quiet), time.monotonic()
        while True:
            self.heard[-1] += self.unplayed[:size]
            piece = bytes(self.unsaid[:size])
            del self.unplayed[:size], self.unsaid[:size]
            yield piece + self._quiet[len(piece) :]
            due += _TICK_SECONDS
            await asyncio.sleep(due - time.monotonic())

    def play(self, audio):
        self.unplayed += audio
        self.answer_is_complete = False

    def end_answer(self):
        self.answer_is_complete = True

    def stop_playing(self):
        self.unplayed.clear()
        if self.heard[-1]:
            self.heard.append(bytearray())

    @property
    def seconds_heard(self):
        return len(self.heard[-1]) / self.bytes_per_second

    async def say(self, recording):
        self.unsaid += recording
        await until(lambda: not self.unsaid)

    async def converse(self):
        """Say the first recording, interrupt its answer with the second, and hear that one's answer out."""
        first, second = self.recordings
        await self.say(first)
        await until(lambda: self.seconds_heard > 3)
        await self.say(second)
        await until(
            lambda: self.heard[1:] and self.heard[-1] and self.answer_is_complete and not self.unplayed
        )

    async def dictate(self, texts, end_turn=None):
        """Speak two turns, and wait for each one's final text. The client adds (is_final, text) to `texts`.

        The first turn goes on through the recordings until some text has come. The last is the second turn.
        """
        *sentences, last = self.recordings
        num_said = 0
        while not texts and num_said < len(sentences):
            await self.say(sentences[num_said])
            num_said += 1
        while_speaking = list(texts)
        for count, recording in enumerate([b"", last], 1):
            await self.say(recording)
            if end_turn:
                await end_turn()
            await until(lambda count=count: sum(is_final for is_final, _ in texts) >= count)
        finals = [text for is_final, text in texts if is_final]
        return {"num_said": num_said, "while_speaking": while_speaking, "finals": finals}


async def run_until_done(main, *background):
    """Return the result of `main`. A failure of a background coroutine ends it."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in background]
        result = await main
        for task in tasks:
            task.cancel()
    return result
