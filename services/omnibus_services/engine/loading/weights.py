"""Loads a checkpoint's tensors strictly."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from omnibus.errors import SetupError, format_list
from omnibus_services.checkpoints import weight_files
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.spec import explain_load_errors


class Weights:
    """Hands out each tensor as the model is built, so only one tensor is in memory twice."""

    def __init__(
        self,
        source: Path,
        placement: Placement,
        tensors: Mapping[str, Tensor] | None = None,
        files: Sequence[Path] = (),
    ) -> None:
        """`source` is a transformers folder or a file of tensors. It only names `tensors` or `files`."""
        self.placement = placement
        self.source = source
        self._readers: dict[str, Callable[[], Tensor]] = {}
        if tensors is not None:
            self._readers = {name: tensor.detach for name, tensor in tensors.items()}
        else:
            for path in files or (weight_files(source) if source.is_dir() else [source]):
                with explain_load_errors(path, "weights"):
                    self._readers |= _readers(path)
        self._unused = set(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str) -> Tensor:
        """Return the tensor as it was saved: on the CPU, in the file's dtype."""
        return self._map(name).clone()  # Without a copy, the whole file stays mapped.

    def _map(self, name: str) -> Tensor:
        """Return a view of the file, of which only the parts that are used get read."""
        if name not in self:
            raise _missing_tensors_error(self.source, [name])
        self._unused.discard(name)
        return self._readers[name]()

    @property
    def unused(self) -> frozenset[str]:
        return frozenset(self._unused)

    def mark_taken(self, names: Sequence[str]) -> None:
        self._unused.difference_update(names)

    def origins(self) -> dict[str, tuple[Path, str]]:
        """Return each tensor's file and its name there, or nothing unless all are read as they were saved."""
        reads = {n: r.args for n, r in self._readers.items() if isinstance(r, partial) and r.func is _read}
        return reads if len(reads) == len(self._readers) else {}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._map(name).shape)

    def put(self, name: str) -> Tensor:
        return self.placement.put(self.take(name))

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self.take(f"{name}.weight"), self.take(f"{name}.bias")

    def count(self, prefix: str) -> int:
        """Count the numbered layers under `prefix`."""
        return len(
            {name[len(prefix) :].split(".")[1] for name in self._readers if name.startswith(f"{prefix}.")}
        )

    def rename(self, patterns: Mapping[str, str]) -> None:
        """Rename tensors by regular expression, so that shared layers find them."""
        for pattern, replacement in patterns.items():
            self._readers = {re.sub(pattern, replacement, name): read for name, read in self._readers.items()}
            self._unused = {re.sub(pattern, replacement, name) for name in self._unused}

    def transpose(self, pattern: str) -> None:
        """Transpose the matrices whose names match, as GPT-2's must be to serve as linear layers."""
        for name in filter(re.compile(pattern).search, list(self._readers)):
            self._readers[name] = partial(lambda read: read().T, self._readers[name])

    def part(self, prefix: str, placement: Placement | None = None) -> "Weights":
        """Hand over the tensors under `prefix`, with the prefix removed from their names."""
        part = copy.copy(self)
        part.placement = placement or self.placement
        part._readers = {
            name.removeprefix(prefix): read for name, read in self._readers.items() if name.startswith(prefix)
        }
        part._unused = set(part._readers)
        self.skip(prefix)
        return part

    def take_weight_norm(self, name: str) -> Tensor:
        """Fold a weight norm's gain and direction into one float32 weight, in either of torch's formats."""
        old = f"{name}.weight_g" in self
        parts = ("weight_g", "weight_v") if old else (f"parametrizations.weight.original{n}" for n in (0, 1))
        gain, direction = (self.take(f"{name}.{part}").float() for part in parts)
        norm = torch.linalg.vector_norm(direction, dim=tuple(range(1, direction.ndim)), keepdim=True)
        weight: Tensor = direction * (gain / norm)
        return weight

    def under(self, prefix: str) -> dict[str, Tensor]:
        """Return the state dict under `prefix`."""
        return {
            name.removeprefix(prefix): self.take(name) for name in self._readers if name.startswith(prefix)
        }

    def network(self, prefix: str, build: Callable[[], Any]) -> Any:
        """Build a library's module and load its weights, without making random ones first."""
        from accelerate import init_empty_weights  # This import is slow, and most models do not need it.

        with init_empty_weights():
            network = build()
        network.load_state_dict(
            {name: self.put(f"{prefix}.{name}".lstrip(".")) for name in network.state_dict()}, assign=True
        )
        return network.to(self.placement.device).eval().requires_grad_(False)

    def skip(self, *prefixes: str) -> None:
        """Mark the tensors under `prefixes` as not needed."""
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def linear(self, *names: str, scale: Tensor | None = None) -> Linear:
        return linear(*self.fuse(*names, scale=scale), self.placement)

    def fuse(self, *names: str, scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Join the weights and biases of layers that share an input. `scale` multiplies each output."""
        parts = {name: self.take(f"{name}.weight") for name in names}
        weight, bias = torch.cat(list(parts.values())), None
        if any(f"{name}.bias" in self for name in names):
            bias = torch.cat([self._bias(name, part) for name, part in parts.items()])
        if scale is not None:
            weight, bias = weight * scale.float()[:, None], None if bias is None else bias * scale.float()
        return weight, bias

    def _bias(self, name: str, weight: Tensor) -> Tensor:
        """Some models give the keys no bias, since it could not change attention's weights."""
        if name.endswith("k_proj") and f"{name}.bias" not in self:
            return weight.new_zeros(len(weight))
        return self.take(f"{name}.bias")

    def check_all_taken(self, *but: str, under: str = "") -> None:
        """End the loading, and refuse any unused tensor whose name does not end in one of `but`."""
        if left := [name for name in self._unused if name.startswith(under) and not name.endswith(but)]:
            raise SetupError(
                f"{self.source} has tensors that this layout has no place for: {format_list(left, limit=3)}."
            )
        if not under:  # A layer that kept this object would otherwise keep a whole pickle in memory.
            self._readers = dict.fromkeys(self._readers, _refuse_late_read)


def _refuse_late_read() -> Tensor:
    raise RuntimeError("A tensor was read after check_all_taken.")


def _readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix != ".safetensors":
        saved = torch.load(path, map_location="cpu", weights_only=True)  # This runs none of a pickle's code.
        return {name: tensor.detach for name, tensor in flatten(saved.get("state_dict", saved)).items()}
    with safe_open(path, "pt") as file:
        return {name: partial(_read, path, name) for name in file.keys()}  # noqa: SIM118 (it is no dict)


def flatten(saved: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors of nested dictionaries under dotted names, without a trainer's other values."""
    tensors: dict[str, Tensor] = {}
    for key, value in saved.items():
        if isinstance(value, Mapping):
            tensors |= flatten(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value
    return tensors


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def load_network(network: Any, folder: Path, placement: Placement, variant: str | None = None) -> Any:
    """Load strictly. transformers and diffusers would only warn of a missing tensor and leave it random."""
    if not (folder / "config.json").is_file():  # transformers would use the class's default sizes.
        raise SetupError(f"{folder} has no config.json. Download it again.")
    with explain_load_errors(folder, network.__name__):
        model, report = network.from_pretrained(
            folder,
            dtype=placement.dtype,
            variant=variant,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    check_shapes(report, folder)
    if report["missing_keys"]:
        raise _missing_tensors_error(folder, report["missing_keys"])
    placed: nn.Module = model.to(placement.device).eval().requires_grad_(False)
    return placed


def check_shapes(report: Mapping[str, Any], source: Path | str) -> None:
    """Check a report made with `ignore_mismatched_sizes`, since transformers' own error names no tensor."""
    if names := [name for name, *_ in report["mismatched_keys"]]:
        raise SetupError(
            f"{source} has tensors of other shapes than its config gives: {format_list(names, limit=3)}."
        )


def silence_logging(*libraries: Any) -> None:
    """The libraries' warnings would put callers' prompts in the log."""
    for library in libraries:
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()


def _missing_tensors_error(folder: Path, names: list[str]) -> SetupError:
    return SetupError(f"{folder} lacks the tensors {format_list(names, limit=3)}. Download it again.")
