"""`omnibus sound` and `omnibus image`."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import rich.progress
import typer
from rich.console import Console

from omnibus import Client, End, Frame, Image, Progress, Stream
from omnibus.audio import record
from omnibus.errors import SetupError
from omnibus.formats import FORMATS
from omnibus.images import IMAGE_FORMATS, encode_image, image_format_named
from omnibus.protocol.kinds import IMAGE, SOUND
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus.transport.stream import watched
from omnibus_deploy import flags
from omnibus_deploy.calling import chosen_model, format_for, running_stack, write

Negative = Annotated[str | None, flags.flag("negative-prompt", "What to steer away from.")]
Steps = Annotated[int | None, flags.flag("steps", "Denoising steps; by default, the model's number.")]
Guidance = Annotated[float | None, flags.flag("guidance", "How closely to follow the text.")]


def sound(
    text: Annotated[str, typer.Argument(help="What the sound is to be.")],
    output: flags.AudioOutput = Path("sound.wav"),
    model: flags.Model = None,
    length: Annotated[
        float | None, flags.flag("length", "In seconds; by default, all that the model can.")
    ] = None,
    start: Annotated[
        float | None, flags.flag("start", "Seconds of the piece to leave out at its start.")
    ] = None,
    negative_prompt: Negative = None,
    steps: Steps = None,
    guidance: Guidance = None,
    seed: flags.Seed = None,
    speed: flags.Speed = None,
    sample_rate: flags.SampleRate = None,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Make the sound that a text describes, into a file."""
    audio_format, client = format_for(output, list(FORMATS)), Client(nats, namespace)

    async def make() -> None:
        async with running_stack(client) as cards:
            name = chosen_model(cards, SOUND, model).name
            stream = client.sound(
                name,
                text,
                audio_length=length,
                audio_start=start,
                negative_prompt=negative_prompt,
                num_inference_steps=steps,
                guidance_scale=guidance,
                seed=seed,
                speed=speed,
                sample_rate=sample_rate,
            )
            async with _with_bar(stream) as frames, record(frames, audio_format) as recording:
                write(output, recording.file)
        seconds = recording.end.usage.audio_seconds or 0
        typer.echo(
            f"Wrote {output}: {seconds:.1f} s at {recording.sample_rate} Hz, made by {name}.", err=True
        )

    asyncio.run(make())


def image(
    text: Annotated[str, typer.Argument(help="What the picture is to show.")],
    output: Annotated[Path, flags.output("png", ".png, .jpg or .webp")] = Path("image.png"),
    model: flags.Model = None,
    size: Annotated[str | None, flags.flag("size", "WIDTHxHEIGHT; by default, the model's.")] = None,
    count: Annotated[int, flags.flag("count", "How many. Several are numbered: image-1.png.", "-n")] = 1,
    negative_prompt: Negative = None,
    steps: Steps = None,
    guidance: Guidance = None,
    seed: flags.Seed = None,
    lora: Annotated[str | None, flags.flag("lora", "The name of one of the model's LoRAs.")] = None,
    lora_scale: Annotated[float, flags.flag("lora-scale", "How strongly the LoRA applies.")] = 1.0,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Make the picture that a text describes, into a file."""
    image_format = image_format_named(format_for(output, [*IMAGE_FORMATS, "jpg"]))
    if count > 1 and str(output) == "-":
        raise SetupError("Standard output takes one picture. Give a file's name with -o.")
    client = Client(nats, namespace)

    async def make() -> tuple[str, list[Frame]]:
        async with running_stack(client) as cards:
            name = chosen_model(cards, IMAGE, model).name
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
            async with _with_bar(stream) as frames:
                return name, [frame async for frame in frames]

    name, frames = asyncio.run(make())
    for frame in frames:
        if isinstance(frame, Image):
            path = output.with_stem(f"{output.stem}-{frame.index + 1}") if count > 1 else output
            write(path, io.BytesIO(encode_image(frame.pixels, image_format)))
            height, width, _ = frame.pixels.shape
            typer.echo(f"Wrote {path}: {width}x{height}, made by {name}.", err=True)
        elif isinstance(frame, End) and (read := (frame.result or {}).get("revised_prompt")):
            typer.echo(f"The text is too long for {name}, which read only this: {read}", err=True)


@asynccontextmanager
async def _with_bar(stream: Stream) -> AsyncIterator[AsyncIterator[Frame]]:
    columns = (
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    bar = rich.progress.Progress(
        "Denoising", *columns, console=Console(stderr=True), speed_estimate_period=300
    )
    task = bar.add_task("")

    async def show(progress: Progress) -> None:
        bar.update(task, completed=progress.step, total=progress.total)
        bar.start()  # only now, so that a request that is refused shows its error alone

    try:
        async with stream as frames:
            yield watched(frames, show)
    finally:
        if bar.live.is_started:
            bar.stop()
