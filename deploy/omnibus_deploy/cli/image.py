"""`omnibus image` generates images from a description."""

import asyncio
import io
from pathlib import Path
from typing import Annotated

import typer

from omnibus import Client, End, Frame, Image
from omnibus.errors import SetupError
from omnibus.images import IMAGE_FORMATS, encode_image, get_image_format
from omnibus.protocol.kinds import IMAGE
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import choose_model, connect_to_stack, output_format, write_output
from omnibus_deploy.cli.diffusion import GuidanceScale, NegativePromptFlag, Steps, with_progress_bar


def image(
    text: Annotated[str, typer.Argument(help="What the image is to show.")],
    output: Annotated[Path, flags.output_flag("png", ".png, .jpg or .webp")] = Path("image.png"),
    model: flags.ModelName = None,
    size: Annotated[str | None, flags.flag("size", "WIDTHxHEIGHT; by default, the model's.")] = None,
    count: Annotated[int, flags.flag("count", "How many. Several are numbered: image-1.png.", "-n")] = 1,
    negative_prompt: NegativePromptFlag = None,
    steps: Steps = None,
    guidance: GuidanceScale = None,
    seed: flags.SeedFlag = None,
    lora: Annotated[str | None, flags.flag("lora", "The name of one of the model's LoRAs.")] = None,
    lora_scale: Annotated[float, flags.flag("lora-scale", "How strongly the LoRA applies.")] = 1.0,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Make the image that a text describes, into a file."""
    image_format = get_image_format(output_format(output, [*IMAGE_FORMATS, "jpg"]))
    if count > 1 and str(output) == "-":
        raise SetupError("Standard output takes one image. Give a file's name with -o.")
    client = Client(nats, namespace)

    async def generate() -> tuple[str, list[Frame]]:
        async with connect_to_stack(client) as cards:
            name = choose_model(cards, IMAGE, model).name
            stream = client.image(
                name,
                text,
                size=size,
                n=count,
                negative_prompt=negative_prompt,
                num_inference_steps=steps,
                guidance_scale=guidance,
                seed=seed,
                lora=lora and {"name": lora, "scale": lora_scale},
            )
            async with with_progress_bar(stream) as frames:
                return name, [frame async for frame in frames]

    name, frames = asyncio.run(generate())
    for frame in frames:
        if isinstance(frame, Image):
            path = output.with_stem(f"{output.stem}-{frame.index + 1}") if count > 1 else output
            write_output(path, io.BytesIO(encode_image(frame.pixels, image_format)))
            height, width, _ = frame.pixels.shape
            typer.echo(f"Wrote {path}: {width}x{height}, made by {name}.", err=True)
        elif isinstance(frame, End) and (revised_prompt := (frame.result or {}).get("revised_prompt")):
            typer.echo(f"The text is too long for {name}, which read only this: {revised_prompt}", err=True)
