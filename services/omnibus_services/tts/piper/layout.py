"""Describes the parts into which a voice's graph is split, as they are kept on disk."""

from pydantic import BaseModel

DURATION_NOISE = "duration_noise"
LATENT_NOISE = "latent_noise"
LAYOUT_FILE, ENCODER_FILE, ZEROS_FILE = "layout.json", "encoder.onnx", "zeros.onnx"


class Block(BaseModel):
    """A block of convolutions over time. It reads the block before it, and may read the encoder's prior."""

    file: str
    context: int  # This many steps of its input, on either side, affect a step of its output.
    input_steps: int  # This and the next are steps per frame.
    output_steps: int
    output_channels: int

    @property
    def context_frames(self) -> int:
        return -(-self.context // self.input_steps)


class Layout(BaseModel):
    blocks: list[Block]  # The last one makes the samples.
