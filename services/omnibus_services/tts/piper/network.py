"""Implements one voice's network, which encodes a whole sentence and then decodes it in windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus_services.disk_cache import cached_folder
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.tts.piper.layout import (
    DURATION_NOISE,
    ENCODER_FILE,
    LATENT_NOISE,
    LAYOUT_FILE,
    ZEROS_FILE,
    Layout,
)
from omnibus_services.tts.piper.sessions import Arena, PiperSession, Tensors

_MAX_ENCODER_THREADS = 4  # Its operators are too small for more.
_HERE = Path(__file__).parent
RECIPE = sorted([*_HERE.glob("*.py"), *_HERE.with_name("graphs").glob("*.py")])


@dataclass(frozen=True)
class EncodedSentence:
    voice_inputs: Tensors  # These are the speaker id and the scales.
    durations: NDArray[np.float32]  # Each phoneme id lasts this many frames.
    frames: int
    prior: Tensors  # These are the flow's inputs, each [1, channels, frames].
    # Each block's output is [1, channels, steps]. It begins at its offset, since earlier steps are spent.
    outputs: list[NDArray[np.float32]]
    offsets: list[int]
    options: RunOptions | None

    def output(self, block: int, start: int, stop: int) -> NDArray[np.float32]:
        return self.outputs[block][..., start - self.offsets[block] : stop - self.offsets[block]]


class PiperNetwork:
    """A block's windows are independent of each other, so several threads may work on one sentence."""

    def __init__(self, path: Path, threads: int) -> None:
        with cached_folder("piper", [path], RECIPE, partial(_split, path)) as folder:
            self.blocks = Layout.model_validate_json((folder / LAYOUT_FILE).read_bytes()).blocks
            arena = Arena.shared(folder / ZEROS_FILE)
            # The encoder has no windows to share out, and all of it comes before the first audio.
            self._encoder = PiperSession(folder / ENCODER_FILE, arena, min(threads, _MAX_ENCODER_THREADS))
            self._sessions = [PiperSession(folder / block.file, arena) for block in self.blocks]
        self.samples_per_frame = self.blocks[-1].output_steps

    def encode(
        self,
        ids: list[int],
        voice_inputs: Tensors,
        noise: np.random.Generator,
        options: RunOptions | None = None,
    ) -> EncodedSentence:
        """Run the text encoder. All the noise is drawn here, so that the windows cannot change it."""
        text: Tensors = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            DURATION_NOISE: noise.standard_normal((1, 2, len(ids)), np.float32),
        }
        prior = self._encoder.run(voice_inputs | text, options)
        durations = prior.pop(self._encoder.outputs[0]).ravel()
        frames = max(tensor.shape[-1] for tensor in prior.values())
        outputs = [
            np.empty((1, block.output_channels, frames * block.output_steps), np.float32)
            for block in self.blocks
        ]
        prior[LATENT_NOISE] = noise.standard_normal((1, outputs[0].shape[1], frames), np.float32)
        return EncodedSentence(voice_inputs, durations, frames, prior, outputs, [0] * len(outputs), options)

    def make_room(self, sentence: EncodedSentence, number: int, done: Sequence[int], stop: int) -> None:
        """Keep a block's output only up to the frame `stop`, and from where the next block will read it.

        `done` has each block's frames so far. A paused stream would otherwise hold 10 MB for a long sentence.
        """
        block = self.blocks[number]
        first = done[number] * block.output_steps
        if number + 1 < len(self.blocks):
            reader = self.blocks[number + 1]
            first = max(done[number + 1] * reader.input_steps - reader.context, 0)
        kept = sentence.output(number, first, done[number] * block.output_steps)
        new = np.full((1, block.output_channels, stop * block.output_steps - first), np.nan, np.float32)
        new[..., : kept.shape[-1]] = kept
        sentence.outputs[number], sentence.offsets[number] = new, first

    def run(self, sentence: EncodedSentence, number: int, start: int, stop: int) -> None:
        """Fill in these frames of a block's output. The block before must have done them, with context."""
        block = self.blocks[number]
        left = max(start * block.input_steps - block.context, 0)
        right = min(stop * block.input_steps + block.context, sentence.frames * block.input_steps)
        window = {name: tensor[..., left:right] for name, tensor in sentence.prior.items()}
        if number:
            window[self._sessions[number - 1].outputs[0]] = sentence.output(number - 1, left, right)
        (output,) = self._sessions[number].run(sentence.voice_inputs | window, sentence.options).values()
        start, stop = start * block.output_steps, stop * block.output_steps
        offset = left * block.output_steps // block.input_steps
        sentence.output(number, start, stop)[:] = output[..., start - offset : stop - offset]

    def samples(self, sentence: EncodedSentence, start: int, stop: int) -> Samples:
        """Return these frames of the last block's output."""
        steps = self.samples_per_frame
        samples: Samples = sentence.output(-1, start * steps, stop * steps)[0, 0]
        return samples


def _split(path: Path, folder: Path) -> None:
    # A voice that is cached does without onnx, which saves time and memory.
    from omnibus_services.tts.piper.graph_split import split_graph

    split_graph(path, folder)
