"""The LoRAs that a worker holds, of which each request has one or none."""

from pathlib import Path
from typing import Any

from torch import nn

from omnibus.errors import SetupError, format_list, invalid_field
from omnibus.protocol.requests.image import Lora
from omnibus_services.spec import loading


class Loras:
    def __init__(self, pipeline: Any, sources: dict[str, str], files: dict[str, Path]) -> None:
        self._pipeline = pipeline
        self._sources = sources
        # An adapter's name becomes part of its modules' names, which a user's may not be fit for.
        self._adapters = {name: f"listed{number}" for number, name in enumerate(files)}
        for name, file in files.items():
            _load(pipeline, name, file, self._adapters[name])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._adapters)

    def find(self, lora: Lora) -> str:
        """A path is compared with the list, and never opened. Beside one, the name is only a label."""
        for name, source in self._sources.items():
            # The list's relative paths have been made absolute.
            as_written = lora.path and source.endswith("/" + lora.path.removeprefix("./"))
            if (lora.path == source or as_written) if lora.path else lora.name == name:
                return self._adapters[name]
        choice = (
            f"Set its name to one of: {format_list(self.names)}."
            if self.names
            else "It was started with none."
        )
        raise invalid_field("lora", f"This is not on the model's list of LoRAs. {choice}")

    def choose(self, lora: Lora | None) -> None:
        """Every request does this first, so nothing depends on how the one before it ended."""
        if lora:
            self._pipeline.enable_lora()
            self._pipeline.set_adapters([self.find(lora)], [lora.scale])
        elif self._adapters:
            self._pipeline.disable_lora()


def _load(pipeline: Any, name: str, file: Path, adapter: str) -> None:
    """diffusers drops what fits no layer, and writes what is no LoRA into the model itself."""
    before = _weights(pipeline)
    with loading(file, "a LoRA for this model"):
        pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=adapter)
    if not any(
        adapter in names for part, names in pipeline.get_list_adapters().items() if "text" not in part
    ):
        raise SetupError(f"The LoRA {name!r} fits no layer of this model's denoiser. Take it off the list.")
    if not before <= _weights(pipeline):
        raise SetupError(
            f"The LoRA {name!r} changes the model for every request. Merge it into a checkpoint."
        )


def _weights(pipeline: Any) -> set[tuple[nn.Parameter, int]]:
    """Each with the number of times that it was written to."""
    networks = [part for part in pipeline.components.values() if isinstance(part, nn.Module)]
    return {(weight, weight._version) for network in networks for weight in network.parameters()}
