"""The waveforms that reference implementations gave on the tiny checkpoints, in float32 on a CPU.

    python -m tests.parity.recorded PYTHON KIND...

records those kinds again. PYTHON is that of an environment with their libraries (docs/testing.md).
"""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.support.families import BY_NAME
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import difference

FILE = Path(__file__).with_name("recorded.npz")
STRIDE = 37  # Every 37th sample is kept. No codec has a stride that shares a factor with this.

_GREEDY = {
    "input": "Good day to you.",
    "max_new_tokens": 24,
    "extra_params": {"do_sample": False, "subtalker_dosample": False},
}
_CLONE = _GREEDY | {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}
_SEEDED = {"input": "Good day to you.", "max_new_tokens": 8, "seed": 5}
_SAMPLED = _SEEDED | {"ref_audio": make_reference_audio(16_000, 2.9)}
_COLD = {"input": "Good day to you.", "max_new_tokens": 16, "extra_params": {"temperature": 0}}
_WHOLE = {"max_new_tokens": 150}  # Each model stops before this limit.
_DRAWN = _SEEDED | {"max_new_tokens": 16}


def _clip(rate, seconds=1.3, hiss=0):
    return {"ref_audio": make_reference_audio(rate, seconds, hiss=hiss), "ref_text": "Ah."}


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
    "a clone of a long sample": ("Base", _CLONE | {"ref_audio": make_reference_audio(24_000, 12.1)}),
    "plain": ("VoxCPM2", _SEEDED),
    "Chinese": ("VoxCPM2", _SEEDED | {"input": "你好，世界。", "seed": 6}),
    "a description": (
        "VoxCPM2",
        _SEEDED | {"instructions": "An old man", "extra_params": {"cfg_value": 1.5}},
    ),
    "a reference": ("VoxCPM2", _SAMPLED),
    "a continuation": ("VoxCPM2", _SAMPLED | {"ref_text": "Ah."}),
    "both": ("VoxCPM2", _SAMPLED | {"ref_text": "Ah.", "extra_params": {"mode": "ref_continuation"}}),
    "Higgs v2, to its end": ("Higgs v2", _COLD | _WHOLE),
    "Higgs v2, a clone": ("Higgs v2", _COLD | _clip(24_000)),
    "Higgs v3, a tag": ("Higgs v3", _COLD | {"input": "<|emotion:anger|>Good day.", "max_new_tokens": 12}),
    "Higgs v3, a clone": ("Higgs v3", _COLD | _clip(24_000)),
    "Higgs v3, a sample alone": ("Higgs v3", _COLD | {"ref_audio": make_reference_audio(24_000, 1.71)}),
    "Voxtral, to its end": ("Voxtral TTS", _SEEDED | _WHOLE | {"voice": "casual_female"}),
    "Voxtral, guided": ("Voxtral TTS", _DRAWN | {"voice": "FR_male", "extra_params": {"cfg_alpha": 2}}),
    "Ming, to its end": ("Ming TTS", _SEEDED | _WHOLE),
    "Ming, instructions": (
        "Ming TTS",
        _DRAWN | {"instructions": "An old man.", "extra_params": {"cfg": 1.5}},
    ),
    "Ming, a vector": ("Ming TTS", _DRAWN | {"speaker_embedding": np.sin(np.arange(192)).tolist()}),
    "Ming, a sample alone": ("Ming TTS", _DRAWN | {"ref_audio": make_reference_audio(44_100)}),
    "Ming, a clone": ("Ming TTS", _DRAWN | _clip(44_100, 3.1)),
    "Fish, to its end": ("Fish Speech", _COLD | _WHOLE),
    "Fish, a clone": ("Fish Speech", _COLD | _clip(44_100, 6.3)),
    "MOSS delay, to its end": ("MOSS delay", _COLD | _WHOLE),
    "MOSS delay, a clone": (
        "MOSS delay",
        _COLD
        | _clip(24_000, 1.7)  # With so little text, the tokens depend on the reference audio.
        | {"input": "Ja.", "language": "German", "instructions": "Sadly."},
    ),
    "MOSS local, to its end": ("MOSS local", _COLD | _WHOLE),
    "MOSS local, a clone": (
        "MOSS local",
        _COLD | _clip(48_000, 1.7) | {"language": "German", "instructions": "Sadly."},
    ),
    # These have hiss, since an empty mel band holds only the FFT's rounding, which differs between CPUs.
    "CosyVoice3, an instruction": (
        "CosyVoice3",
        _COLD | _clip(24_000, hiss=0.05) | {"ref_text": "Be sad.<|endofprompt|>"},
    ),
    "CosyVoice3, to its end": (
        "CosyVoice3",
        _COLD | _WHOLE | _clip(24_000, hiss=0.05) | {"input": "Good day to you, and to all the others."},
    ),
    "CosyVoice3, tags": (
        "CosyVoice3",
        _COLD
        | _clip(24_000, 2.1, hiss=0.05)
        | {"input": "[breath]Good [D][EY1].", "normalize": False, "ref_text": "Be kind.<|endofprompt|>Ah."},
    ),
}


def kind_of(case):
    return BY_NAME[CASES[case][0]]


@cache
def recording(case):
    with np.load(FILE) as recordings:
        return recordings[case]


def distance_from_recording(samples, case):
    return difference(samples[::STRIDE], recording(case))


def run_reference_library(python, family, checkpoint, batches):
    """Return the audio of each request, the seconds that each batch took, and the library's version."""
    with tempfile.TemporaryDirectory() as folder:

        def as_path(file):
            (path := Path(folder, f"{hash(file)}.wav")).write_bytes(file)
            return str(path)

        requests, results = Path(folder, "requests.json"), Path(folder, "results.npz")
        requests.write_text(json.dumps(batches, default=as_path))
        command = [python, "-m", "tests.parity.run_library", family, checkpoint, requests, results]
        if (
            run := subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        ).returncode:
            sys.exit(run.stderr)
        with np.load(results) as made:
            sounds = [made[f"arr_{n}"] for n in range(sum(map(len, batches)))]
            return sounds, made["seconds"].tolist(), str(made["library"])


def record(python, *names):
    recorded = dict(np.load(FILE))
    for kind in (BY_NAME[name] for name in names):
        cases = {case: request for case, (_, request) in CASES.items() if kind_of(case) is kind}
        with tempfile.TemporaryDirectory() as folder:
            batches = [[request] for request in cases.values()]
            sounds, _, recorded[kind.library] = run_reference_library(
                python, kind.library, kind.build(Path(folder)), batches
            )
        recorded |= {name: sound[::STRIDE] for name, sound in zip(cases, sounds, strict=True)}
    np.savez_compressed(FILE, **recorded)


if __name__ == "__main__":
    record(*sys.argv[1:])
