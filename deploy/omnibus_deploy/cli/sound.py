"""`omnibus sound` generates a sound from a description."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from omnibus import Client
from omnibus.audio import record
from omnibus.formats import FORMATS
from omnibus.protocol.kinds import SOUND
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import choose_model, connect_to_stack, output_format, write_output
from omnibus_deploy.cli.diffusion import GuidanceScale, NegativePromptFlag, Steps, with_progress_bar


def sound(
    text: Annotated[str, typer.Argument(help="What the sound is to be.")],
    output: flags.AudioFile = Path("sound.wav"),
    model: flags.ModelName = None,
    length: Annotated[
        float | None, flags.flag("length", "In seconds; by default, all that the model can.")
    ] = None,
    start: Annotated[
        float | None, flags.flag("start", "Seconds of the piece to leave out at its start.")
    ] = None,
    negative_prompt: NegativePromptFlag = None,
    steps: Steps = None,
    guidance: GuidanceScale = None,
    seed: flags.SeedFlag = None,
    speed: flags.SpeedFlag = None,
    sample_rate: flags.SampleRateFlag = None,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Make the sound that a text describes, into a file."""
    audio_format, client = output_format(output, list(FORMATS)), Client(nats, namespace)

    async def generate() -> None:
        async with connect_to_stack(client) as cards:
            name = choose_model(cards, SOUND, model).name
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
            async with with_progress_bar(stream) as frames, record(frames, audio_format) as recording:
                write_output(output, recording.file)
        seconds = recording.end.usage.audio_seconds or 0
        typer.echo(
            f"Wrote {output}: {seconds:.1f} s at {recording.sample_rate} Hz, made by {name}.", err=True
        )

    asyncio.run(generate())
