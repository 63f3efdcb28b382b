"""What the makers' libraries say to some requests, on the tiny checkpoints, in float32 on a CPU.

    python -m tests.peers.recorded PYTHON

records it again, with the Python of an environment that has those libraries (docs/adding-a-model.md).
"""

import io
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from tests.support import qwen3_tts, voxcpm2

FILE = Path(__file__).with_name("recorded.npz")
STRIDE = 37  # of the samples that are kept; it shares no factor with any rate of a codec

CHECKPOINTS = {
    "CustomVoice": partial(qwen3_tts.checkpoint, task="CustomVoice"),
    "VoiceDesign": partial(qwen3_tts.checkpoint, task="VoiceDesign"),
    "Base": partial(qwen3_tts.checkpoint, task="Base"),
    "VoxCPM2": voxcpm2.checkpoint,
}


def sample(rate, seconds=1.3, pitch=140):
    """A WAV file of something like a vowel that glides."""
    time = np.arange(int(rate * seconds)) / rate
    phase = 2 * np.pi * pitch * (time + 0.2 * time**2)
    sound = sum(np.sin(n * phase) / n for n in range(1, 20)) * (0.2 + 0.1 * np.sin(17 * time))
    soundfile.write(file := io.BytesIO(), sound, rate, format="WAV")
    return file.getvalue()


_GREEDY = {
    "input": "Good day to you.",
    "max_new_tokens": 24,
    "extra_params": {"do_sample": False, "subtalker_dosample": False},
}
_CLONE = _GREEDY | {"ref_audio": sample(24_000), "ref_text": "Ah."}
_SEEDED = {"input": "Good day to you.", "max_new_tokens": 8, "seed": 5}
_SAMPLED = _SEEDED | {"ref_audio": sample(16_000, 2.9)}

CASES = {
    "a speaker": ("CustomVoice", _GREEDY | {"voice": "Ryan", "language": "English"}),
    "instructions": ("CustomVoice", _GREEDY | {"voice": "serena", "instructions": "Say it sadly."}),
    "a dialect": ("CustomVoice", _GREEDY | {"voice": "eric", "input": "你好。", "language": "Chinese"}),
    "text read on the way": ("CustomVoice", _GREEDY | {"voice": "ryan", "non_streaming_mode": False}),
    "a designed voice": ("VoiceDesign", _GREEDY | {"instructions": "An old man.", "language": "German"}),
    "a vector": ("Base", _CLONE | {"x_vector_only_mode": True}),
    "a clone": ("Base", _CLONE),
    "a clone with more text than frames": ("Base", _CLONE | {"ref_text": "It is a rather long transcript."}),
    "a clone with all text first": ("Base", _CLONE | {"non_streaming_mode": True}),
    "a clone of a long sample": ("Base", _CLONE | {"ref_audio": sample(24_000, 12.1)}),
    "plain": ("VoxCPM2", _SEEDED),
    "Chinese": ("VoxCPM2", _SEEDED | {"input": "你好，世界。", "seed": 6}),
    "a description": (
        "VoxCPM2",
        _SEEDED | {"instructions": "An old man", "extra_params": {"cfg_value": 1.5}},
    ),
    "a reference": ("VoxCPM2", _SAMPLED),
    "a continuation": ("VoxCPM2", _SAMPLED | {"ref_text": "Ah."}),
    "both": ("VoxCPM2", _SAMPLED | {"ref_text": "Ah.", "extra_params": {"mode": "ref_continuation"}}),
}


def by_the_makers(python, family, checkpoint, batches):
    """The sound of each request, the seconds that each batch took, and the library's name."""
    with tempfile.TemporaryDirectory() as folder:

        def as_path(file):
            (path := Path(folder, f"{hash(file)}.wav")).write_bytes(file)
            return str(path)

        requests, results = Path(folder, "requests.json"), Path(folder, "results.npz")
        requests.write_text(json.dumps(batches, default=as_path))
        command = [python, "-P", Path(__file__).with_name("makers.py"), family, checkpoint, requests, results]
        if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(run.stderr)
        with np.load(results) as made:
            sounds = [made[f"arr_{n}"] for n in range(sum(map(len, batches)))]
            return sounds, made["seconds"].tolist(), str(made["library"])


def record(python):
    recorded = {}
    for kind, build in CHECKPOINTS.items():
        cases = {name: request for name, (checkpoint, request) in CASES.items() if checkpoint == kind}
        with tempfile.TemporaryDirectory() as folder:
            family = "voxcpm2" if kind == "VoxCPM2" else "qwen3_tts"
            batches = [[request] for request in cases.values()]
            sounds, _, recorded[family] = by_the_makers(python, family, build(Path(folder)), batches)
        recorded |= {name: sound[::STRIDE] for name, sound in zip(cases, sounds, strict=True)}
    np.savez_compressed(FILE, **recorded)


if __name__ == "__main__":
    record(sys.argv[1])
