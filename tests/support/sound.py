"""Measures the words, length and pitch of audio."""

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
    """Return the median fundamental of the voiced 40 ms stretches, by autocorrelation."""
    size, found = rate // 25, []
    for start in range(0, len(samples) - size, size):
        piece = samples[start : start + size]
        correlation = np.correlate(piece, piece, "full")[size - 1 :]
        lag = rate // 500 + np.argmax(correlation[rate // 500 : rate // 70])
        if correlation[0] > 1e-3 * size and correlation[lag] > 0.6 * correlation[0]:
            before, peak, after = correlation[lag - 1 : lag + 2]  # The true peak lies between samples.
            found.append(rate / (lag + (before - after) / (2 * (before - 2 * peak + after))))
    return np.median(found)


@cache
def load_whisper_pipeline():
    """Load transformers' own Whisper, which shares no code with the product's transcriber."""
    from transformers import pipeline

    return pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")


@cache
def transcribe(data, audio_format="wav"):
    """Return the words in a file. Any length up to 30 s costs about the same, so join short clips."""
    resampler = av.AudioResampler("flt", "mono", 16_000)
    with _open(data, audio_format) as container:
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return load_whisper_pipeline()(samples, generate_kwargs={"language": "en", "num_beams": 1})["text"]


def words_of(text):
    return re.findall(r"[a-z']+", text.lower())


def word_error_rate(said, heard):
    return jiwer.wer(" ".join(words_of(said)), " ".join(words_of(heard)))


def decode(data, audio_format):
    """Decode a file with FFmpeg, and return its samples as [channels, n] and their rate."""
    resampler = av.AudioResampler("fltp")
    with _open(data, audio_format) as container:
        frames = [out for frame in container.decode(audio=0) for out in resampler.resample(frame)]
    return np.hstack([frame.to_ndarray() for frame in frames]), frames[0].sample_rate


def _open(data, audio_format):
    bare = {"format": audio_format, "options": {"sample_rate": "8000"}}
    return av.open(io.BytesIO(data), **bare if audio_format in ("mulaw", "alaw") else {})
