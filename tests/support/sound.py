"""Listening to results: words, length and pitch."""

import io
import re
from functools import cache

import av
import jiwer
import numpy as np
import soundfile

from omnibus import Audio


async def samples_of(stream):
    async with stream as frames:
        return np.concatenate([frame.samples async for frame in frames if isinstance(frame, Audio)], axis=-1)


def read_wav(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")


def pitch(samples, rate):
    """The median fundamental of the voiced 40 ms stretches, by autocorrelation."""
    size, found = rate // 25, []
    for start in range(0, len(samples) - size, size):
        piece = samples[start : start + size]
        likeness = np.correlate(piece, piece, "full")[size - 1 :]
        lag = rate // 500 + np.argmax(likeness[rate // 500 : rate // 70])
        if likeness[0] > 1e-3 * size and likeness[lag] > 0.6 * likeness[0]:
            before, peak, after = likeness[lag - 1 : lag + 2]  # the true peak lies between samples
            found.append(rate / (lag + (before - after) / (2 * (before - 2 * peak + after))))
    return np.median(found)


@cache
def _whisper():
    from transformers import pipeline

    return pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")


def transcribe(data, audio_format="wav"):
    resampler = av.AudioResampler("flt", "mono", 16_000)
    with _open(data, audio_format) as container:
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return _whisper()(samples, generate_kwargs={"language": "en", "num_beams": 1})["text"]


def words_of(text):
    return re.findall(r"[a-z']+", text.lower())


def word_error_rate(said, heard):
    return jiwer.wer(" ".join(words_of(said)), " ".join(words_of(heard)))


def decode(data, audio_format):
    """A file as FFmpeg's decoders read it: samples of [channels, n], and their rate."""
    resampler = av.AudioResampler("fltp")
    with _open(data, audio_format) as container:
        frames = [out for frame in container.decode(audio=0) for out in resampler.resample(frame)]
    return np.hstack([frame.to_ndarray() for frame in frames]), frames[0].sample_rate


def _open(data, audio_format):
    bare = {"format": "mulaw", "options": {"sample_rate": "8000"}} if audio_format == "mulaw" else {}
    return av.open(io.BytesIO(data), **bare)
