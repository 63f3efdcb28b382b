"""One row a model family: how to recognise its checkpoint, and what to import.

A family's package has a light module, `files`, with its `Options` and `fetch(spec)`, and a heavy
one, `adapter`, with `load(spec)`, which only the family's own worker imports.
"""

import importlib
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from omnibus import Client
from omnibus.errors import SetupError, listed
from omnibus_services.runtime.service import Service
from omnibus_services.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    name: str
    stages: tuple[str, ...]
    package: str
    hub_names: str  # a pattern for the other names that it goes by
    marker: str  # a glob for a file that only its checkpoints have

    @property
    def options(self) -> type[BaseModel]:
        schema: type[BaseModel] = importlib.import_module(f"{self.package}.files").Options
        return schema

    def fetch(self, spec: ModelSpec) -> None:
        """Check the spec, and download what is not yet on disk."""
        importlib.import_module(f"{self.package}.files").fetch(spec)

    def load(self, spec: ModelSpec, client: Client) -> Service:
        """The model, warmed up, in the stage that serves it."""
        adapter = importlib.import_module(f"{self.package}.adapter").load(spec)
        stage: Service = importlib.import_module(f"omnibus_services.{self.stages[0]}.stage").serving(
            adapter, client
        )
        return stage


FAMILIES = (
    Family(
        name="piper",
        stages=("tts",),
        package="omnibus_services.tts.piper",
        hub_names=r"rhasspy/piper-voices|[a-z]{2,3}_[A-Z]{2}-\w+-(x_low|low|medium|high)",
        marker="*.onnx.json",
    ),
    Family(
        name="kokoro",
        stages=("tts",),
        package="omnibus_services.tts.kokoro",
        hub_names=r"onnx-community/Kokoro-82M-v1\.0-ONNX",
        marker="voices/*.bin",
    ),
)


def family_by_name(source: str) -> Family | None:
    return next((f for f in FAMILIES if source == f.name or re.fullmatch(f.hub_names, source)), None)


def family_of(source: str) -> Family:
    if family := family_by_name(source):
        return family
    path = Path(source)
    if not path.exists():
        names = listed(family.name for family in FAMILIES)
        raise SetupError(f"There is no model, folder or stack file {source!r}. The models by name: {names}.")
    folder = path if path.is_dir() else path.parent
    for family in FAMILIES:
        if any(folder.glob(family.marker)):
            return family
    markers = ", ".join(f"{family.marker} for {family.name}" for family in FAMILIES)
    raise SetupError(f"{folder} holds no checkpoint that Omnibus knows. It looks for {markers}.")
