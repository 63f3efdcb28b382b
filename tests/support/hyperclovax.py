"""HyperCLOVAX's stages in the test's own process, on random weights."""

import io
from functools import cache

from PIL import Image

from omnibus import Client, Text
from omnibus_services.registry import family_by_name
from omnibus_services.spec import ModelSpec
from tests.parity import recorded_hyperclovax
from tests.parity.recorded_hyperclovax import INPUTS, SAMPLE
from tests.support.checkpoints.folders import make_folder
from tests.support.checkpoints.hyperclovax import taught

UNITS, CODES = INPUTS["units"].tolist(), INPUTS["codes"].tolist()
VOICES = {"fixed": {}, "cloned": {"ref_audio": SAMPLE}}


@cache
def build_checkpoint(name):
    """`name` is "usual" or "other", the two checkpoints on which OmniServe was recorded."""
    return getattr(recorded_hyperclovax, name)(make_folder())


def load_stage(stage, name="usual", device="cpu"):
    spec = ModelSpec("model", str(build_checkpoint(name)), device, "float32", stage=stage)
    return family_by_name("hyperclovax").load(spec, Client())


def model_of(stage):
    """Return the adapter inside a stage."""
    return getattr(
        stage, {"thinker": "_thinker", "audio-decoder": "_vocoder", "image-decoder": "_decoder"}[stage.stage]
    )


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def image_part(file):
    return {"type": "input_image", "input_image": {"data": file}}


def audio_part(file):
    return {"type": "input_audio", "input_audio": {"data": file}}


IMAGE, AUDIO = image_part(encode_png(INPUTS["pixels"])), audio_part(taught.tone())


def chat_fields(*parts, role="user", **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": role, "content": content}], "codes": True, "seed": 1} | fields


async def answer(stage, request):
    """Return the reply's tokens, its frames before the end, and its end."""
    *frames, end = [frame async for frame in await stage.accept(request, None)]
    texts = [frame for frame in frames if isinstance(frame, Text)]
    return [token for frame in texts for token in frame.token_ids or ()], frames, end
