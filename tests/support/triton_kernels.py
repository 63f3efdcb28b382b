"""Runs Triton kernels without a GPU: in Triton's interpreter, or only as far as their machine code.

TRITON_INTERPRET would decide for the whole process, at import. These switch within a block instead.
"""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from omnibus_services.engine.kernels.selection import KERNELS


def require_triton():
    """Return the module, or skip the test. With CI set, fail instead."""
    if os.environ.get("CI") and not find_spec("triton"):
        pytest.fail("needs triton, and with CI set a missing tool is a failure", pytrace=False)
    return pytest.importorskip("triton")


def with_all_kernels(placement):
    return replace(placement, kernels=frozenset(kernel.name for kernel in KERNELS))


@dataclass(frozen=True)
class Launch:
    function: object
    grid: tuple
    arguments: tuple
    keywords: dict
    # The interpreter adds the addresses of each load and each store.
    loads: list = field(default_factory=list)
    stores: list = field(default_factory=list)

    @property
    def name(self):
        return self.function.__name__

    @property
    def named(self):
        return dict(zip(self.function.arg_names, self.arguments, strict=False)) | self.keywords

    @property
    def variant(self):
        """Triton compiles once for all the launches in which this is equal."""
        return self.name, str(_binder(self.function)(*self.arguments, **self.keywords)[1:])


@cache
def _binder(function):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(function.signature, function.params, backend)


@contextmanager
def on_launch(handle):
    """Call `handle` with each launch, in place of the GPU."""

    def run(function, *arguments, grid, warmup, **keywords):
        handle(Launch(function, grid, arguments, keywords))

    with patch.object(require_triton().JITFunction, "run", run):
        yield


@contextmanager
def interpreted():
    """Run kernels on CPU tensors. Each launch is added to the yielded list."""
    launches = []

    def run(launch):
        launches.append(launch)
        _interpret(launch)
        _check_bounds(launch)

    with on_launch(run):
        yield launches


def kernels_on(device):
    """Within this block, kernels run on `device`: in the interpreter if that is a CPU."""
    return interpreted() if device == "cpu" else nullcontext()


def _interpret(launch):
    triton = require_triton()
    from triton.runtime import interpreter

    def call(function, *arguments, **keywords):
        return _interpreted(function.fn).rewrite()(*arguments, **keywords)

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        # Triton 3.6 calls int() on an array for a loop's bounds, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def load(pointers, mask, *rest):
        launch.loads.append(pointers.data[mask.data.astype(bool)])
        return type(builder).create_masked_load(builder, pointers, mask, *rest)

    def store(pointers, values, mask, *rest):
        launch.stores.append(pointers.data[mask.data.astype(bool)])
        return type(builder).create_masked_store(builder, pointers, values, mask, *rest)

    builder, original = interpreter.interpreter_builder, interpreter._patch_lang_tensor
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(patch.object(triton.JITFunction, "__call__", call))
        stack.enter_context(patch.multiple(builder, **_bfloat16_fixes(interpreter)))
        stack.enter_context(patch.multiple(builder, create_masked_load=load, create_masked_store=store))
        # The checks for integer overflow take half of the time, and report nothing outside a debug build.
        stack.enter_context(
            patch.object(builder, "options", replace(builder.options, sanitize_overflow=False))
        )
        # Triton's own functions, such as `tl.sum`, are written with the names in `tl.core`.
        stack.callback(interpreter._patch_lang(triton.language.sum.fn).restore)
        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", patch_tensor))
        _interpreted(launch.function.fn)[launch.grid](*launch.arguments, **launch.keywords)


def addresses_in(tensor, accesses):
    """Return the distinct addresses among `accesses` that lie from the tensor's first element to its last."""
    addresses = np.unique(np.concatenate([np.zeros(0, np.uint64), *accesses]))
    return addresses[_is_inside(addresses, tensor)]


def _is_inside(addresses, tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (addresses >= tensor.data_ptr()) & (addresses <= tensor.data_ptr() + last * tensor.itemsize)


def _check_bounds(launch):
    """An access outside its tensor may go unseen on a CPU, and would end the worker on a GPU."""
    addresses = np.concatenate(launch.loads + launch.stores)
    tensors = [value for value in launch.named.values() if isinstance(value, torch.Tensor)]
    assert np.any([_is_inside(addresses, each) for each in tensors], 0).all(), (
        f"{launch.name} is out of bounds"
    )


@cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _bfloat16_fixes(interpreter):
    """The interpreter keeps bfloat16 as integers. It would multiply those, and it does not round."""
    import triton.language as tl

    handle, builder = interpreter.TensorHandle, interpreter.interpreter_builder
    cast_impl, create_dot = builder.cast_impl, builder.create_dot

    def widen(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(value, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast_impl(widen(value), dtype)
        return handle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    return {"cast_impl": cast, "create_dot": lambda a, b, *rest: create_dot(widen(a), widen(b), *rest)}


def compile_for(capability, launch):
    """Compile a launch as Triton would on a GPU of that compute capability, such as 90."""
    triton = require_triton()
    from triton.backends.compiler import GPUTarget

    gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.jit, "driver", SimpleNamespace(active=gpu)):
        return launch.function.warmup(*launch.arguments, grid=launch.grid, **launch.keywords)


def spilled_bytes(compiled):
    """Ask ptxas how much of a compiled kernel's registers it had to keep in memory."""
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernel.ptx").write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [require_triton().knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return max(map(int, re.findall(r"(\d+) bytes spill", report)))
