"""Compares the times that a speech model gives its words with those at which a recogniser hears them."""

import io
import re
from difflib import SequenceMatcher
from functools import cache

import numpy as np
import soundfile
from scipy.signal import resample_poly

from omnibus import Audio, Text

TOLERANCE_SECONDS = 0.15


async def timed_speech(client, model, text, **fields):
    """Return the samples, their rate and the timed words."""
    async with client.speak(model, text, word_timestamps=True, **fields) as stream:
        frames = [frame async for frame in stream]
    audio = [frame for frame in frames if isinstance(frame, Audio)]
    words = [word for frame in frames if isinstance(frame, Text) for word in frame.words]
    return np.concatenate([frame.samples for frame in audio]), audio[0].sample_rate, words


def wav_of(samples, rate):
    soundfile.write(file := io.BytesIO(), samples, rate, format="wav")
    return file.getvalue()


@cache
def _wav2vec2():
    from transformers import pipeline

    return pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h", device="cpu")


def heard_by_wav2vec2(samples, rate):
    chunks = _wav2vec2()(resample_poly(samples, 16_000, rate), return_timestamps="word")["chunks"]
    return [{"word": chunk["text"], "start": chunk["timestamp"][0]} for chunk in chunks]


def start_offsets(words, heard):
    """Return how much later each word is heard than it is said to start. A misheard word is left out."""
    ours, theirs = ([re.sub(r"\W", "", word["word"].lower()) for word in side] for side in (words, heard))
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return {
        a + i: heard[b + i]["start"] - words[a + i]["start"] for a, b, size in blocks for i in range(size)
    }


def share_in_time(offsets):
    return float(np.mean(np.abs(list(offsets)) <= TOLERANCE_SECONDS))
