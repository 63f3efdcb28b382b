"""Chooses a model's device and dtype, and turns device failures into errors."""

import gc
import json
import logging
import os
import secrets
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from omnibus.errors import OmnibusError, SetupError, format_list
from omnibus_services.engine.kernels.selection import select_kernels
from omnibus_services.engine.loading.nvidia import driver_version
from omnibus_services.engine.parallel.group import ALONE, Group
from omnibus_services.runtime.device_threads import select_device
from omnibus_services.runtime.jobs import Job
from omnibus_services.runtime.usage import report_device
from omnibus_services.spec import ModelSpec, is_out_of_memory

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPES |= {"float": torch.float32, "half": torch.float16}  # vLLM accepts these names too.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    graphs: bool  # If true, steps are padded to buckets and replayed as CUDA graphs.
    packed: bool = False  # If true, linear layers keep their weights packed as float16.
    quantized: bool = False  # If true, causal transformers and their heads run on the 8-bit CPU back end.
    kernels: frozenset[str] = frozenset()  # These run in Triton, and the others as their torch references.
    gpu_share: float = 1.0  # The rest of the GPU's memory is meant for other workers.
    group: Group = ALONE  # These ranks each have a slice of the model.

    @property
    def can_sync(self) -> bool:
        """A forward pass may read tensor values to skip work only where that waits for no device."""
        return self.device.type == "cpu" and not self.graphs

    @property
    def as_fp32(self) -> "Placement":
        """Codecs run in float32, because their rounding errors would be audible."""
        return replace(self, dtype=torch.float32)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)


def choose_placement(spec: ModelSpec, gpu_dtype: torch.dtype) -> Placement:
    """The default is a GPU in `gpu_dtype` if the machine has one, and otherwise the CPU in float32."""
    device = open_device(spec)
    dtypes = _DTYPES | {"auto": torch.float32 if device.type == "cpu" else gpu_dtype}
    if (dtype := dtypes.get(spec.dtype or "auto")) is None:
        raise SetupError(f"{spec.name} cannot run in {spec.dtype!r}. The dtypes: {format_list(dtypes)}.")
    on_cuda = device.type == "cuda"
    card = f" ({torch.cuda.get_device_name(device)}, {spec.gpu_share:.0%} of its memory)" if on_cuda else ""
    quantized = device.type == "cpu" and spec.dtype in (None, "auto")
    precision = str(dtype).removeprefix("torch.") + ", with 8-bit weights where the model allows" * quantized
    log.info("Loading %s on %s%s in %s.", spec.name, device, card, precision)
    packed = quantized and "fbgemm" in torch.backends.quantized.supported_engines
    graphs = on_cuda and spec.kernels and not spec.enforce_eager
    placement = Placement(device, dtype, graphs, packed, quantized, gpu_share=spec.gpu_share)
    if on_cuda and spec.kernels:
        placement = select_kernels(placement)
        kernels = ", ".join(sorted(placement.kernels)) or "none"
        log.info("Triton kernels: %s. CUDA graphs: %s.", kernels, "on" if placement.graphs else "off")
    return placement


def open_device(spec: ModelSpec) -> torch.device:
    """Set the device up for this thread and the model's own. An unusable GPU never gives way to the CPU."""
    name = spec.device or ("cuda" if torch.cuda.is_available() or driver_version() else "cpu")
    try:
        # A GPU that this build of torch has no code for fails only when a kernel is launched.
        device = (torch.ones(1, device=name) + 1).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise SetupError(f"{spec.name} cannot run on {name!r} ({cause}). {_advice(name)}") from None
    if device.type == "cuda":
        gc.collect()  # An earlier model of this process may still fill the GPU.
        torch.cuda.set_device(device)
        select_device.set(partial(torch.cuda.set_device, device))
        report_device(str(device), partial(torch.cuda.memory_reserved, device))
        torch.cuda.set_per_process_memory_fraction(spec.gpu_memory_utilization or 1.0, device)
        # cuDNN's attention builds a plan for each new shape, which would stall every stream.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # Vocoders run in float32 for its precision, and TF32's rounding would differ from chunk to chunk.
        torch.backends.cudnn.allow_tf32 = False
    else:
        report_device(str(device))
    return device


def _advice(device: str) -> str:
    if not (device.startswith("cuda") and (driver := driver_version())):
        return "Choose another --device."
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        f"torch {torch.__version__} is built {build}, and NVIDIA's driver is {driver}. "
        + (f"CUDA_VISIBLE_DEVICES is {visible}. " if visible else "")
        + "See GPUs in docs/configuration.md, or choose another --device, such as cpu."
    )


def make_generator(seed: int | None) -> torch.Generator:
    """The generator is on the CPU, so that a seed gives the same noise on every device."""
    return torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)


def guard_device(job: Job, advice: str = "Try again when the worker is less busy.") -> Job:
    """Fail only this job if it runs out of memory, with `advice`. End the process if the device is lost."""
    try:
        yield from job
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            log.warning("A request ran out of memory: %s", error)
            raise OmnibusError("internal", f"The model's device ran out of memory. {advice}") from None
        if isinstance(error, torch.AcceleratorError):
            log.exception("The device is lost, and only a new process can have it back.")
            exit_for_restart()
        raise


def exit_for_restart() -> NoReturn:
    """End the process from any thread. A normal exit could wait for the device for ever."""
    logging.shutdown()
    os._exit(1)


def check_finite(
    values: NDArray[Any], advice: str = "Lower guidance_scale, or serve it in a wider --dtype."
) -> NDArray[Any]:
    """An overflow would otherwise come out as silence or as a black image."""
    if not np.isfinite(values).all():
        raise overflow_error(advice)
    return values


def overflow_error(advice: str) -> OmnibusError:
    return OmnibusError("internal", f"The model's numbers overflowed. {advice}")


if __name__ == "__main__":  # The supervisor runs this, to keep torch out of its own process.
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    print(json.dumps({str(card.uuid): card.total_memory for card in cards}))
