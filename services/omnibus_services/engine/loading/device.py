"""Where a model runs, and what becomes of a request when its device fails."""

import logging
import os
import secrets
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omnibus.errors import OmnibusError, SetupError, listed
from omnibus_services.runtime.jobs import Job
from omnibus_services.spec import ModelSpec, is_out_of_memory

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPES |= {"float": torch.float32, "half": torch.float16}  # as vLLM also calls them

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    graphs: bool  # whether steps are padded to buckets and replayed
    packed: bool = False  # whether the engine's linear layers keep their weights in float16

    @property
    def looks(self) -> bool:
        """Whether a pass may look at its values, to leave work out: that waits for no device here."""
        return self.device.type == "cpu" and not self.graphs

    @property
    def wide(self) -> "Placement":
        """For a codec, whose rounding would be heard."""
        return replace(self, dtype=torch.float32)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)


def place(spec: ModelSpec, gpu_dtype: torch.dtype) -> Placement:
    """Unless the operator says otherwise: a GPU in `gpu_dtype` if there is one, else the CPU in float32."""
    name = spec.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise SetupError(f"{spec.name} cannot run on {name!r} ({cause}). Choose another --device.") from None
    dtypes = _DTYPES | {"auto": torch.float32 if device.type == "cpu" else gpu_dtype}
    if (dtype := dtypes.get(spec.dtype or "auto")) is None:
        raise SetupError(f"{spec.name} cannot run in {spec.dtype!r}. The dtypes: {listed(dtypes)}.")
    on_cuda = device.type == "cuda"
    if on_cuda:
        torch.cuda.set_device(device)
        torch.cuda.set_per_process_memory_fraction(spec.gpu_memory_utilization or 1.0, device)
    can_pack = device.type == "cpu" and "fbgemm" in torch.backends.quantized.supported_engines
    packed = can_pack and spec.dtype in (None, "auto")
    return Placement(device, dtype, graphs=on_cuda and not spec.enforce_eager, packed=packed)


def seeded(seed: int | None) -> torch.Generator:
    """On the CPU, so that a seed draws the same noise for every device."""
    return torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)


def guarded(job: Job, advice: str) -> Job:
    """Want of memory fails the job alone, with `advice` to its caller. A lost device ends the process."""
    try:
        yield from job
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            log.warning("A request ran out of memory: %s", error)
            raise OmnibusError("internal", f"The model's device ran out of memory. {advice}") from None
        if isinstance(error, torch.AcceleratorError):
            log.exception("The device is lost, and only a new process can have it back.")
            logging.shutdown()
            os._exit(1)
        raise


def finite(
    values: NDArray[Any], advice: str = "Lower guidance_scale, or serve it in a wider --dtype."
) -> NDArray[Any]:
    """An overflow would otherwise come out as silence, or as a black picture."""
    if not np.isfinite(values).all():
        raise overflow(advice)
    return values


def overflow(advice: str) -> OmnibusError:
    return OmnibusError("internal", f"The model's numbers overflowed. {advice}")


if __name__ == "__main__":  # for `omnibus serve`, which keeps torch out of its own process
    print(*(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(torch.cuda.device_count())))
