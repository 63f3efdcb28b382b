"""Loads a checkpoint's tensors strictly."""

import copy
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn

from omnibus.errors import SetupError, listed
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.hub import weight_files


class Weights:
    """For a model that is written here. It takes each tensor as it builds, so only one is in memory twice."""

    def __init__(self, source: Path, placement: Placement, held: Mapping[str, Tensor] | None = None) -> None:
        """`source` is a folder that transformers saved, or one file of tensors; or it has `held` these."""
        self.placement = placement
        self._source = source
        self._readers: dict[str, Callable[[], Tensor]] = {}
        if held is not None:
            self._readers = {name: tensor.clone for name, tensor in held.items()}
        else:
            for path in weight_files(source) if source.is_dir() else [source]:
                self._readers |= _readers(path)
        self._unused = set(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str) -> Tensor:
        """As it was saved: on the CPU, in the file's dtype."""
        if name not in self:
            raise _lacking(self._source, [name])
        self._unused.discard(name)
        return self._readers[name]()

    def put(self, name: str) -> Tensor:
        return self.placement.put(self.take(name))

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self.take(f"{name}.weight"), self.take(f"{name}.bias")

    def count(self, prefix: str) -> int:
        """The numbered members of a list of layers."""
        return len(
            {name[len(prefix) :].split(".")[1] for name in self._readers if name.startswith(f"{prefix}.")}
        )

    def rename(self, patterns: Mapping[str, str]) -> None:
        """So that shared blocks find tensors that were saved under other names."""
        for pattern, replacement in patterns.items():
            self._readers = {re.sub(pattern, replacement, name): read for name, read in self._readers.items()}
            self._unused = {re.sub(pattern, replacement, name) for name in self._unused}

    def part(self, prefix: str, placement: Placement | None = None) -> "Weights":
        """Hands over all under `prefix`, named without it."""
        part = copy.copy(self)
        part.placement = placement or self.placement
        part._readers = {
            name.removeprefix(prefix): read for name, read in self._readers.items() if name.startswith(prefix)
        }
        part._unused = set(part._readers)
        self.skip(prefix)
        return part

    def normed(self, name: str) -> Tensor:
        """A weight in float32, made of its gain and its direction, in either of torch's spellings."""
        old = f"{name}.weight_g" in self
        parts = ("weight_g", "weight_v") if old else (f"parametrizations.weight.original{n}" for n in (0, 1))
        gain, direction = (self.take(f"{name}.{part}").float() for part in parts)
        weight: Tensor = direction * (gain / torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True))
        return weight

    def under(self, prefix: str) -> dict[str, Tensor]:
        """All of one part, for a library's network."""
        return {
            name.removeprefix(prefix): self.take(name) for name in self._readers if name.startswith(prefix)
        }

    def network(self, prefix: str, build: Callable[[], Any]) -> Any:
        """A library's network, with no random weights made first."""
        with init_empty_weights():
            network = build()
        network.load_state_dict(
            {name: self.put(f"{prefix}.{name}".lstrip(".")) for name in network.state_dict()}, assign=True
        )
        return network.to(self.placement.device).eval().requires_grad_(False)

    def skip(self, *prefixes: str) -> None:
        """Parts that the model is served without."""
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def linear(self, *names: str, scale: Tensor | None = None) -> Linear:
        """Layers that share their input, as one. `scale` multiplies each output."""
        weight = torch.cat([self.take(f"{name}.weight") for name in names])
        biased = any(f"{name}.bias" in self for name in names)
        bias = torch.cat([self.take(f"{name}.bias") for name in names]) if biased else None
        if scale is not None:
            weight, bias = weight * scale.float()[:, None], None if bias is None else bias * scale.float()
        return linear(weight, bias, self.placement)

    def check_all_taken(self, *but: str, under: str = "") -> None:
        """A tensor left over, unless its name ends in one of `but`, is a part that the model would lack."""
        if left := [name for name in self._unused if name.startswith(under) and not name.endswith(but)]:
            raise SetupError(
                f"{self._source} has tensors that this layout has no place for: {listed(left, limit=3)}."
            )


def _readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix != ".safetensors":
        saved = torch.load(path, map_location="cpu", weights_only=True)  # which runs none of a pickle's code
        return {name: tensor.clone for name, tensor in saved.get("state_dict", saved).items()}
    with safe_open(path, "pt") as file:
        return {name: partial(_read, path, name) for name in file.keys()}  # noqa: SIM118 (it is no dict)


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name).clone()  # or the whole file would stay mapped
    return tensor


def load_network(network: Any, folder: Path, placement: Placement, variant: str | None = None) -> Any:
    """For transformers and diffusers, which would only warn of a missing tensor and leave it random."""
    model, report = network.from_pretrained(
        folder, dtype=placement.dtype, variant=variant, output_loading_info=True
    )
    if report["missing_keys"]:
        raise _lacking(folder, report["missing_keys"])
    placed: nn.Module = model.to(placement.device).eval().requires_grad_(False)
    return placed


def quieten(*libraries: Any) -> None:
    """Their warnings would put callers' prompts in the log."""
    for library in libraries:
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()


def _lacking(folder: Path, names: list[str]) -> SetupError:
    return SetupError(f"{folder} lacks the tensors {listed(names, limit=3)}. Download it again.")
