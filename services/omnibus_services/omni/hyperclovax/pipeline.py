"""Describes the family to the omni pipeline."""

from dataclasses import dataclass

from omnibus_services.omni.hyperclovax import prompt
from omnibus_services.spec import ModelSpec


@dataclass(frozen=True)
class HyperClovaxModel:
    name: str
    languages: tuple[str, ...] = prompt.LANGUAGES
    read_aloud_fields = staticmethod(prompt.read_aloud_fields)


def load(spec: ModelSpec) -> HyperClovaxModel:
    return HyperClovaxModel(spec.name)
