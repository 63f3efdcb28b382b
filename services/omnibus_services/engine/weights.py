"""Loads a checkpoint's tensors strictly."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from omnibus.errors import SetupError, listed
from omnibus_services.engine.devices import Placement
from omnibus_services.engine.linear import Linear, linear
from omnibus_services.hub import weight_files


class Weights:
    """For a model that is written here. It takes each tensor as it builds, so only one is in memory twice."""

    def __init__(self, folder: Path, placement: Placement) -> None:
        self.placement = placement
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self._unused = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str) -> Tensor:
        """As it was saved: on the CPU, in the file's dtype."""
        if name not in self:
            raise _lacking(self._folder, [name])
        self._unused.discard(name)
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name).clone()  # or the whole file would stay mapped
        return tensor

    def linear(self, *names: str) -> Linear:
        """Layers that share their input, as one."""
        weight = torch.cat([self.take(f"{name}.weight") for name in names])
        biased = any(f"{name}.bias" in self for name in names)
        return linear(
            weight,
            torch.cat([self.take(f"{name}.bias") for name in names]) if biased else None,
            self.placement,
        )

    def check_all_taken(self, *but: str) -> None:
        """A tensor left over, unless its name ends in one of `but`, is a part that the model would lack."""
        if left := [name for name in self._unused if not name.endswith(but)]:
            raise SetupError(
                f"{self._folder} has tensors that this layout has no place for: {listed(left, limit=3)}."
            )


def load_network(network: Any, folder: Path, placement: Placement, variant: str | None = None) -> Any:
    """For transformers and diffusers, which would only warn of a missing tensor and leave it random."""
    model, report = network.from_pretrained(
        folder, dtype=placement.dtype, variant=variant, output_loading_info=True
    )
    if report["missing_keys"]:
        raise _lacking(folder, report["missing_keys"])
    placed: nn.Module = model.to(placement.device).eval().requires_grad_(False)
    return placed


def plain_tokenizer(tokenizer: Any) -> Any:
    """The one inside transformers', without the cutting and padding that its training may have left on."""
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer


def quieten(*libraries: Any) -> None:
    """Their warnings would put callers' prompts in the log."""
    for library in libraries:
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()


def _lacking(folder: Path, names: list[str]) -> SetupError:
    return SetupError(f"{folder} lacks the tensors {listed(names, limit=3)}. Download it again.")
