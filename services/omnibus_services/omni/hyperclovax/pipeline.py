"""The family's part in its pipeline. The thinker has already sorted its tokens."""

from dataclasses import dataclass

from omnibus_services.omni.hyperclovax import prompt as asking
from omnibus_services.spec import ModelSpec


@dataclass(frozen=True)
class Model:
    name: str
    languages: tuple[str, ...] = asking.LANGUAGES
    reading = staticmethod(asking.reading)


def load(spec: ModelSpec) -> Model:
    return Model(spec.name)
