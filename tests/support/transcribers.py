"""Runs the transcriber stage in the test's own process."""

from functools import cache

from omnibus import Client
from omnibus.transcripts import Transcript
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support.recordings import saved


@cache
def load_transcriber(source="openai/whisper-tiny", dtype=None):
    return family_of(source).load(ModelSpec("ears", source, "cpu", dtype), Client())


async def run_transcriber(stage, samples, **fields):
    return await Transcript.of(await stage.accept({"file": saved(samples, subtype="FLOAT"), **fields}, None))
