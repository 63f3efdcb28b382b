"""Puts sounds in a room, and runs the turns stage over them in the test's own process."""

from dataclasses import dataclass

import numpy as np

from omnibus.encoders import to_int16
from omnibus.protocol.frames import Input, Turn
from tests.support.noises import room

RATE = 16_000


@dataclass(frozen=True)
class Event:
    name: str
    audio_ms: int
    sent_ms: float  # So much audio had been sent when the event came.


def _is_audible(samples, rate):
    """Say which samples lie within 30 dB of the loudest 10 ms."""
    power = np.convolve(np.square(samples), np.ones(rate // 100), "same")
    return power > power.max() / 1000


def trimmed(samples, rate=RATE):
    audible = np.flatnonzero(_is_audible(samples, rate))
    return samples[audible[0] : audible[-1]]


def halves(sentence, rate=RATE):
    """Cut a sentence at the quietest point of its middle third, and drop the quiet there."""
    power = np.convolve(np.square(sentence), np.ones(rate // 25), "same")
    third = len(sentence) // 3
    cut = third + power[third : 2 * third].argmin()
    audible = np.flatnonzero(_is_audible(sentence, rate))
    return sentence[audible[0] : audible[audible <= cut][-1]], sentence[
        audible[audible >= cut][0] : audible[-1]
    ]


def in_room(*parts, rate=RATE, db=-60, seed=0):
    """Join sounds and pauses, which are given in seconds, over a room's noise. Return 16-bit PCM."""
    samples = np.concatenate([np.zeros(round(part * rate)) if np.isscalar(part) else part for part in parts])
    samples += room(len(samples) / rate + 1, rate, db, seed)[: len(samples)]
    return to_int16(samples.astype(np.float32)).tobytes()


async def detect(service, pcm, rate=RATE, piece_bytes=None, **fields):
    """Return the events of some audio, which is sent in pieces of 10 ms unless told otherwise."""
    piece_bytes, sent = piece_bytes or rate // 50, 0

    async def next_input():
        nonlocal sent
        piece = pcm[sent : sent + piece_bytes]
        sent += len(piece)
        return Input(audio=piece, last=sent == len(pcm))

    frames = await service.accept({"sample_rate": rate, **fields}, next_input)
    return [
        Event(each.event, each.audio_ms, 500 * sent / rate) async for each in frames if isinstance(each, Turn)
    ]


def named(events, name):
    return [event for event in events if event.name == name]
