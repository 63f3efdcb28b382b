"""Records OmniServe, HyperCLOVAX's reference implementation, on the tiny checkpoints in float32 on a CPU.

    python -m tests.parity.recorded_hyperclovax PYTHON CHECKOUT_OF_OMNISERVE

docs/testing.md describes the reference environment.
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from tests.parity.recorded import STRIDE
from tests.support.checkpoints.hyperclovax import decoders
from tests.support.checkpoints.hyperclovax.thinker import thinker
from tests.support.reference_audio import make_reference_audio

FILE = Path(__file__).with_name("recorded_hyperclovax.npz")
SAMPLE = make_reference_audio(24_000)


def _recording(seconds):
    time = np.arange(round(seconds * 16_000)) / 16_000
    return (0.3 * np.sin(2000 * time + 300 * np.sin(3 * time)) + 0.1 * np.sin(9000 * np.sin(time))).astype(
        np.float32
    )


_rows, _columns = np.mgrid[:130, :200]
INPUTS = {
    "units": np.arange(150) ** 2 % 6561,
    "sample": soundfile.read(io.BytesIO(SAMPLE), dtype="float32")[0],
    "codes": np.arange(729) ** 2 // 7 % decoders.IMAGE_CODES,
    "short": _recording(1.01),
    "long": _recording(81.234),
    "pixels": np.stack([_rows * _columns, 3 * _rows, _columns**2 // 9], -1).astype(np.uint8),
}


def usual(folder):
    return decoders.image_decoder(decoders.audio_decoder(thinker(folder)))


def other(folder):
    """The published decoders' configs are not known, so this has every other setting."""
    changes = dict.fromkeys(("causal", "use_tanh_at_final", "use_bias_at_final", "global_context_att"), True)
    return decoders.image_decoder(
        decoders.audio_decoder(folder, old_spelling=True, **changes), (1,), patchify=True
    )


def thinned(name, values):
    return values[::STRIDE] if name.endswith(("fixed", "cloned", "long vectors")) else values


def record(python, checkout):
    with tempfile.TemporaryDirectory() as folder:
        usual(Path(folder, "usual")), other(Path(folder, "other"))
        np.savez(Path(folder, "inputs.npz"), **INPUTS)
        subprocess.run([python, "-P", Path(__file__).with_name("omniserve.py"), checkout, folder], check=True)
        with np.load(Path(folder, "results.npz")) as results:
            np.savez_compressed(FILE, **{name: thinned(name, values) for name, values in results.items()})


if __name__ == "__main__":
    record(*sys.argv[1:])
