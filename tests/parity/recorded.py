"""What independent implementations say to some requests, on the tiny checkpoints, in float32 on a CPU.

    python -m tests.parity.recorded PYTHON KIND...

records those kinds again, with the Python of an environment that has theirs (docs/adding-a-model.md).
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tests.support.checkpoints import (
    cosyvoice3,
    fish_speech,
    higgs,
    ming_tts,
    moss_tts,
    qwen3_tts,
    voxcpm2,
    voxtral_tts,
)
from tests.support.reference_audio import make_reference_audio

FILE = Path(__file__).with_name("recorded.npz")
STRIDE = 37  # of the samples that are kept; it shares no factor with any rate of a codec

CHECKPOINTS = {
    "CustomVoice": partial(qwen3_tts.checkpoint, task="CustomVoice"),
    "VoiceDesign": partial(qwen3_tts.checkpoint, task="VoiceDesign"),
    "Base": partial(qwen3_tts.checkpoint, task="Base"),
    "VoxCPM2": voxcpm2.checkpoint,
    "Higgs v2": higgs.v2_checkpoint,
    "Higgs v3": higgs.v3_checkpoint,
    "Voxtral TTS": voxtral_tts.checkpoint,
    "Ming TTS": ming_tts.checkpoint,
    "Fish Speech": fish_speech.checkpoint,
    "MOSS delay": partial(moss_tts.checkpoint, variant="delay"),
    "MOSS local": partial(moss_tts.checkpoint, variant="local"),
    "CosyVoice3": cosyvoice3.checkpoint,
}
_LIBRARIES = dict.fromkeys(("CustomVoice", "VoiceDesign", "Base"), "qwen3_tts")
_LIBRARIES |= dict.fromkeys(("MOSS delay", "MOSS local"), "moss_tts")


_GREEDY = {
    "input": "Good day to you.",
    "max_new_tokens": 24,
    "extra_params": {"do_sample": False, "subtalker_dosample": False},
}
_CLONE = _GREEDY | {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}
_SEEDED = {"input": "Good day to you.", "max_new_tokens": 8, "seed": 5}
_SAMPLED = _SEEDED | {"ref_audio": make_reference_audio(16_000, 2.9)}
_COLD = {"input": "Good day to you.", "max_new_tokens": 16, "extra_params": {"temperature": 0}}
_WHOLE = {"max_new_tokens": 150}  # more than it says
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
        | _clip(24_000, 1.7)  # and so little text that the choices depend on the sample
        | {"input": "Ja.", "language": "German", "instructions": "Sadly."},
    ),
    "MOSS local, to its end": ("MOSS local", _COLD | _WHOLE),
    "MOSS local, a clone": (
        "MOSS local",
        _COLD | _clip(48_000, 1.7) | {"language": "German", "instructions": "Sadly."},
    ),
    # With hiss, since an empty band's logarithm is that of the FFT's rounding, which differs by CPU.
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


def run_reference_library(python, family, checkpoint, batches):
    """The sound of each request, the seconds that each batch took, and the library's name."""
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


def record(python, *kinds):
    recorded = dict(np.load(FILE))
    for kind in kinds:
        cases = {name: request for name, (checkpoint, request) in CASES.items() if checkpoint == kind}
        with tempfile.TemporaryDirectory() as folder:
            family = _LIBRARIES.get(kind, kind.lower().replace(" ", "_"))
            batches = [[request] for request in cases.values()]
            sounds, _, recorded[family] = run_reference_library(
                python, family, CHECKPOINTS[kind](Path(folder)), batches
            )
        recorded |= {name: sound[::STRIDE] for name, sound in zip(cases, sounds, strict=True)}
    np.savez_compressed(FILE, **recorded)


if __name__ == "__main__":
    record(*sys.argv[1:])
