"""Holds a worker's LoRAs. Each request uses at most one."""

from pathlib import Path
from typing import Any

from torch import nn

from omnibus.errors import SetupError, format_list, invalid_field
from omnibus.protocol.requests.image import Lora
from omnibus_services.spec import explain_load_errors


class Loras:
    def __init__(self, pipeline: Any, sources: dict[str, str], files: dict[str, Path]) -> None:
        self._pipeline = pipeline
        self._sources = sources
        # An adapter's name becomes part of its modules' names, where a user's name may not be valid.
        self._adapters = {name: f"listed{number}" for number, name in enumerate(files)}
        for name, file in files.items():
            _load(pipeline, name, file, self._adapters[name])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._adapters)

    def find(self, lora: Lora) -> str:
        """Return the LoRA's adapter name.

        A path is only compared with the list, and never opened. If there is a path, the name is ignored.
        """
        for name, source in self._sources.items():
            # The list's relative paths have been made absolute.
            as_written = lora.path and source.endswith("/" + lora.path.removeprefix("./"))
            if (lora.path == source or as_written) if lora.path else lora.name == name:
                return self._adapters[name]
        advice = (
            f"Set its name to one of: {format_list(self.names)}."
            if self.names
            else "It was started with none."
        )
        raise invalid_field("lora", f"This is not on the model's list of LoRAs. {advice}")

    def activate(self, lora: Lora | None) -> None:
        """Switch to a LoRA, or to none. Every request does this first, so no earlier request affects it."""
        if lora:
            self._pipeline.enable_lora()
            self._pipeline.set_adapters([self.find(lora)], [lora.scale])
        elif self._adapters:
            self._pipeline.disable_lora()


def _load(pipeline: Any, name: str, file: Path, adapter: str) -> None:
    """Load a LoRA and check the result.

    diffusers silently drops weights that fit no layer, and writes non-LoRA weights into the model itself.
    """
    before = _weight_versions(pipeline)
    with explain_load_errors(file, "a LoRA for this model"):
        pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=adapter)
    if not any(
        adapter in names for part, names in pipeline.get_list_adapters().items() if "text" not in part
    ):
        raise SetupError(f"The LoRA {name!r} fits no layer of this model's denoiser. Take it off the list.")
    if not before <= _weight_versions(pipeline):
        raise SetupError(
            f"The LoRA {name!r} changes the model for every request. Merge it into a checkpoint."
        )


def _weight_versions(pipeline: Any) -> set[tuple[nn.Parameter, int]]:
    """Return each parameter with the number of times that it has been written to."""
    networks = [part for part in pipeline.components.values() if isinstance(part, nn.Module)]
    return {(weight, weight._version) for network in networks for weight in network.parameters()}
