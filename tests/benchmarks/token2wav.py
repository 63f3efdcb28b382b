"""The work of CosyVoice3's flow and vocoder for 5 s and for 20 s of speech, at the published size.

    .venv/bin/python -m tests.benchmarks.token2wav          # counts operations
    .venv/bin/python -m tests.benchmarks.token2wav --run    # takes CPU time, for about 10 minutes

As on a CPU, the listener has played each chunk before the next is ready.
"""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from omnibus_services.engine.codec.token2wav import Token2Wav
from omnibus_services.engine.loading.device import Placement
from omnibus_services.runtime.jobs import Listener, run_inline_for_result
from omnibus_services.tts.cosyvoice3 import codec as cosyvoice3
from omnibus_services.tts.flow_reference import FlowReference
from tests.families.cosyvoice3.checkpoint import flow_shapes
from tests.support.checkpoints.hift import hift_shapes
from tests.support.checkpoints.layouts import drawn

FRAME_RATE = 25
REFERENCE_SECONDS = 5.4


def load_codec(device):
    """Build the codec with random weights, which on the meta device are only shapes."""

    def readers(path):
        shapes = flow_shapes("real") if path.stem == "flow" else hift_shapes("real", causal=True)
        draw = drawn if device == "cpu" else lambda _, shape: torch.empty(shape, device=device)
        return {name: lambda name=name: draw(name, shapes[name]).float() for name in shapes}

    placement = Placement(torch.device(device), torch.float32, graphs=False, packed=device == "cpu")
    with patch("omnibus_services.engine.loading.weights._readers", readers):
        return cosyvoice3.CosyVoiceCodecDecoder(Path(), placement)


def random_reference(seconds):
    frames, generator = round(seconds * FRAME_RATE), torch.Generator().manual_seed(0)
    return FlowReference(
        frames,
        torch.randint(300, (frames,), generator=generator),
        torch.randn(2 * frames, 80, generator=generator),
        torch.randn(192, generator=generator),
    )


def stream_speech(codec, seconds, reference_seconds=REFERENCE_SECONDS):
    decoder, listener = Token2Wav(codec), Listener()
    stream = decoder.open(0, random_reference(reference_seconds), listener, 1)
    frames = np.random.default_rng(0).integers(300, size=(seconds * FRAME_RATE, 1)).astype(np.float32)
    for frame in frames:
        stream.add([frame])
        if len(stream.frames) == len(frames):
            stream.end()
        decoder.decode_due([stream])
        if run_inline_for_result(stream.take()) is not None:
            listener.underrun_at = 0


class WorkCounter:
    """Streams on the meta device, and counts the floating-point operations of each call."""

    def __init__(self):
        self._codec, self._calls = load_codec("meta"), []
        self._codec.flow.step = self._counted(self._codec.flow.step)
        self._codec.vocoder = self._counted(self._codec.vocoder)

    def __call__(self, *speech):
        def inverse_stft(spectrum, n_fft, hop, window):
            """The real one reads its window's values."""
            return window.new_empty(len(spectrum), (spectrum.shape[2] - 1) * hop)

        self._calls = []
        with (
            patch.object(torch.Tensor, "cpu", lambda tensor: torch.zeros_like(tensor, device="cpu")),
            patch.object(torch, "istft", inverse_stft),
        ):
            stream_speech(self._codec, *speech)
        return self._calls

    def _counted(self, run):
        by_shape = {}

        def counted(mels, *inputs):
            if mels.shape not in by_shape:
                with FlopCounterMode(display=False) as counter:
                    by_shape[mels.shape] = run(mels, *inputs), counter.get_total_flops()
            output, flops = by_shape[mels.shape]
            self._calls.append(flops)
            return output

        return counted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true", help="run it on the CPU instead of counting")
    if parser.parse_args().run:
        codec, unit, work = load_codec("cpu"), "s of CPU time", []
        for seconds in (5, 20):
            started = time.process_time()
            stream_speech(codec, seconds)
            work.append(time.process_time() - started)
    else:
        count = WorkCounter()
        unit, work = "TFLOP", [sum(count(seconds)) / 1e12 for seconds in (5, 20)]
    print(f"5 s: {work[0]:.1f} {unit}. 20 s: {work[1]:.1f} {unit}, which is {work[1] / work[0]:.2f} x.")


if __name__ == "__main__":
    main()
