"""Two pretend GPUs, which compute real values on the CPU and raise `CudaRuleError` where CUDA would fail.

A tensor on one is a CPU tensor whose storage is marked with the GPU's number. One of torch's modes translates
`device=` and `.device`, and another checks each operator. As on a GPU, a capture records operators and
changes no memory, and a replay repeats them on the same memory with none of the model's Python.
"""

import threading
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from omnibus_services.engine.loading import device as loading
from omnibus_services.runtime.device_threads import select_device

aten = torch.ops.aten
CPU = torch.device("cpu")
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The size of these operators' results depends on their inputs' values.
_DYNAMIC = {"nonzero", "nonzero_numpy", "argwhere", "masked_select", "bincount", "unique_consecutive"}
_DYNAMIC |= {"_unique2", "unique_dim", "where.default", "repeat_interleave.Tensor"}
_DYNAMIC |= {"repeat_interleave.self_Tensor"}
_READS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
# A worker tries a GPU before it selects it, and libraries copy weights on threads of their own.
_FROM_ANY_THREAD = {"ones", "add", "to", "_to_copy"}
_NUMPY = {Tensor.numpy, Tensor.__array__}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}


class CudaRuleError(Exception):
    """This is no RuntimeError, so that no handler in the product can mistake it for another failure."""


class _Thread(threading.local):
    current = 0  # Every new thread starts on the first GPU.
    stream = None
    graph = None  # This thread is capturing it.
    target = None  # The running function puts its result on this GPU, or on `CPU`.


_thread = _Thread()


def gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _index(device):
    if device is not None and not isinstance(device, int):
        device = torch.device(device).index
    return _thread.current if device is None else device


def _place(device):
    """Return a GPU's number, or any other device as it is."""
    is_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
    return _index(device) if is_gpu else torch.device(device)


def _refuse_in_capture(what):
    if _thread.graph:
        raise CudaRuleError(f"{what} cannot be captured.")


class Machine:
    """The GPUs' state. Their work is done at once, but counts as finished only when the host waits for it."""

    def __init__(self, memories):
        self.memories = memories
        self.fractions = [1.0] * len(memories)
        self.reserved = 0  # A test sets this to the size of the weights, and `others` to what others hold.
        self.others = 0
        self.pools = []  # This has the memory pool of each capture.
        self.replays = 0
        self.launched = 0
        self.finished = 0
        self.uploads = deque()
        self.default_capture_stream = None

    def launch(self, gpu, what):
        if gpu >= len(self.memories):
            raise RuntimeError("CUDA error: invalid device ordinal")
        self.launched += 1
        # torch's own operators would switch to the tensor's GPU, but not Triton's kernels, streams or events.
        if gpu != _thread.current and what not in _FROM_ANY_THREAD:
            thread = threading.current_thread().name
            raise CudaRuleError(f"{what} is on cuda:{gpu}, but {thread} has cuda:{_thread.current} current.")
        if _thread.graph and gpu != _thread.stream.device.index:
            raise CudaRuleError(f"{what} is on cuda:{gpu}, but the capture's stream is on another GPU.")

    def wait(self, launched=None):
        _refuse_in_capture("Waiting for the device")
        self.finished = max(self.finished, self.launched if launched is None else launched)
        while self.uploads and self.uploads[0][0] <= self.finished:
            _, source, sent = self.uploads.popleft()
            if _bytes_of(source) != sent:
                raise CudaRuleError("Pinned memory was overwritten before its copy to the device had run.")

    def check_arrived(self, tensor):
        if getattr(tensor.untyped_storage(), "arrives", 0) > self.finished:
            raise CudaRuleError("A result was read before the event of its copy to the host.")

    def copy(self, source, target, non_blocking):
        """A copy between the host and a GPU is asynchronous only with pinned memory."""
        _refuse_in_capture("A copy between the host and the device")
        host = source if gpu_of(source) is None else target
        if non_blocking and _is_pinned(host):
            if host is source:
                self.uploads.append((self.launched, source, _bytes_of(source)))
            else:
                target.untyped_storage().arrives = self.launched
        elif host is target or not non_blocking:
            self.wait()


def _bytes_of(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return (
            tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().tobytes()
        )


class _Devices(TorchFunctionMode):
    """Shows marked tensors as being on their GPU, and turns a request for a GPU into one for the CPU."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        result = self._run(function, arguments, keywords)
        if generator := keywords.get("generator"):
            for tensor in _tensors([result]):
                if gpu_of(tensor) != getattr(generator, "gpu", None):
                    raise CudaRuleError("A tensor is drawn from a generator on another device.")
        return result

    def _run(self, function, arguments, keywords):
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as):
            return self._move(name, *arguments, **keywords)
        if function is Tensor.is_pinned:
            return _is_pinned(arguments[0])
        if function is Tensor.pin_memory:
            return self._pin(arguments[0].clone())
        if keywords.get("pin_memory"):
            return self._pin(function(*arguments, **keywords | {"pin_memory": False}))
        if function in _NUMPY and gpu_of(arguments[0]) is not None:
            raise CudaRuleError("A tensor on the device cannot be a NumPy array.")
        if function in _NUMPY or function is Tensor.tolist:
            if gpu_of(arguments[0]) is not None:
                self.machine.wait()
            self.machine.check_arrived(arguments[0])
        place = None if keywords.get("device") is None else _place(keywords["device"])
        if function is Tensor.new_tensor and place is None:
            place = gpu_of(arguments[0])
        if place is None or function is torch._C._nn._parse_to:
            return function(*arguments, **keywords)
        if isinstance(place, int):
            keywords = keywords | {"device": CPU}
        if function in _FROM_DATA or function is Tensor.new_tensor:
            device = torch.device("cuda", place) if isinstance(place, int) else place
            return self._move("to", function(*arguments, **keywords), device)
        return self._placed(place, function, *arguments, **keywords)

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and (gpu := gpu_of(tensor)) is not None:
            return torch.device("cuda", gpu) if name == "device" else name == "is_cuda"
        return getter(tensor)

    def _pin(self, tensor):
        if gpu_of(tensor) is not None:
            raise CudaRuleError("Only a tensor on the host can be pinned.")
        tensor.untyped_storage().pinned = True
        return tensor

    def _placed(self, place, function, *arguments, **keywords):
        _thread.target = place
        try:
            return function(*arguments, **keywords)
        finally:
            _thread.target = None

    def _move(self, name, tensor, *arguments, copy=False, **keywords):
        source = tensor.device if gpu_of(tensor) is None else gpu_of(tensor)
        if name in ("cpu", "cuda"):
            arguments = arguments or (name,)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
        place = source if device is None else _place(device)
        if arguments and isinstance(arguments[0], Tensor) and gpu_of(arguments[0]) is not None:
            place = gpu_of(arguments[0])
        settings = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        if place == source:
            return tensor.to(**settings, copy=copy)
        if not isinstance(place, int) and place != CPU:
            return tensor.to(place, **settings)
        moved = self._placed(place, tensor.to, **settings, copy=True)
        if place == CPU and non_blocking:
            self._pin(moved)  # torch does so too.
        self.machine.copy(tensor, moved, non_blocking)
        return moved


@cache
def _traits(operator):
    name, schema = operator.overloadpacket.__name__, operator._schema
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return SimpleNamespace(
        name=name,
        draws=is_random and not any(word in name for word in ("attention", "dropout", "lstm", "gru")),
        reads=name in _READS or name in _DYNAMIC or f"{name}.{operator._overloadname}" in _DYNAMIC,
        cpu_only=operator.namespace in ("quantized", "mkldnn", "onednn") or "fbgemm" in name,
        writes=[
            (position, argument.name)
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        * (torch.Tag.inplace_view not in operator.tags),
    )


class _Operators(TorchDispatchMode):
    """Checks each operator's inputs, marks its results with their GPU, and records it during a capture."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, _traits(operator), arguments, keywords or {})

    def _run(self, operator, traits, arguments, keywords):
        inputs = list(_tensors((*arguments, *keywords.values())))
        gpus = {gpu_of(tensor) for tensor in inputs} - {None}
        on_host = [tensor for tensor in inputs if gpu_of(tensor) is None]
        if traits.draws:
            _refuse_in_capture(f"The random draw {traits.name}")
        if not operator.is_view or _thread.target is not None:
            for tensor in on_host:
                self.machine.check_arrived(tensor)
        if isinstance(_thread.target, int):
            gpus = {_thread.target}
        if not gpus:
            return operator(*arguments, **keywords)
        gpu = gpus.pop()
        if gpus:
            raise CudaRuleError(f"{traits.name} mixes tensors on two GPUs.")
        self.machine.launch(gpu, traits.name)
        if traits.cpu_only:
            raise CudaRuleError(f"{operator} runs only on a CPU.")
        if traits.reads and keywords.get("output_size") is None:
            _refuse_in_capture(f"{traits.name}, which reads a value back from the device,")
            self.machine.wait()
        if operator.overloadpacket in _INDEXING:
            self._check_indexing(*arguments)
        elif on_host and operator is aten.copy_.default:
            if arguments[1].dim() or gpu_of(arguments[0]) is None or _thread.graph:
                self.machine.copy(arguments[1], arguments[0], len(arguments) > 2 and arguments[2])
        elif on_host and _thread.target is None:
            # A number on the host may be an operand of most operators, since it is passed by value.
            takes_numbers = traits.name not in ("cat", "stack") and not (
                traits.writes and on_host[0] is inputs[0]
            )
            if not takes_numbers or any(tensor.dim() for tensor in on_host):
                raise CudaRuleError(f"{traits.name} mixes tensors on the host and on the device.")

        written = [arguments[at] if at < len(arguments) else keywords[name] for at, name in traits.writes]
        if _thread.graph:
            _thread.graph.save(tensor.untyped_storage() for tensor in _tensors(written))
        result = operator(*arguments, **keywords)
        storages = [tensor.untyped_storage() for tensor in inputs]
        new = {
            position: tensor
            for position, tensor in enumerate(_tensors([result]))
            if not any(tensor.untyped_storage() is storage for storage in storages)
        }
        if _thread.target != CPU:
            for tensor in new.values():
                tensor.untyped_storage().gpu = gpu
        if _thread.graph and (new or written):
            _thread.graph.record(operator, arguments, keywords, new)
        return result

    def _check_indexing(self, tensor, indices, value=None, *_):
        indices = list(_tensors(indices))
        if gpu_of(tensor) is None:
            raise CudaRuleError("Indexing mixes a tensor on the host with indices or values on the device.")
        is_number = value is not None and gpu_of(value) is None
        if is_number and value.dim():
            raise CudaRuleError("Indexing mixes a tensor on the device with values on the host.")
        has_mask = any(index.dtype == torch.bool for index in indices)
        if any(gpu_of(index) is None for index in indices):
            _refuse_in_capture("Indexing with a list or a tensor on the host")
            self.machine.wait()
        elif has_mask != is_number or (has_mask and len(indices) > 1):  # A mask and a number make a fill.
            _refuse_in_capture("Indexing with a mask, or assigning a number by index,")
            self.machine.wait()


def _frozen(value):
    """A graph keeps a tensor's address and shape, and the value of a number on the host."""
    if isinstance(value, Tensor):
        return value.clone() if gpu_of(value) is None else aten.alias(value)
    return type(value)(map(_frozen, value)) if type(value) in (list, tuple) else value


class _Graph:
    machine = None

    def __init__(self):
        self.operations = []
        self.saved = {}  # This holds each storage that the capture writes to, and its earlier bytes.
        self.stream = self.workspace = None
        self.voided = False

    def save(self, storages):
        self.saved |= {id(each): (each, each.clone()) for each in storages if id(each) not in self.saved}

    def record(self, operator, arguments, keywords, results):
        keywords, results = ({key: _frozen(each[key]) for key in each} for each in (keywords, results))
        self.operations.append((operator, _frozen(arguments), keywords, results))

    def replay(self):
        self.machine.launch(self.stream.device.index, "A replay")
        if self.workspace != self.stream.workspace:
            raise CudaRuleError("Freeing another graph of this stream has freed its cuBLAS workspace.")
        self.machine.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
            for operator, arguments, keywords, targets in self.operations:
                results = list(_tensors([operator(*arguments, **keywords)]))
                for position, target in targets.items():
                    target.copy_(results[position])

    def __del__(self):
        if _thread.graph:
            _thread.graph.voided = True
        if self.stream:
            self.stream.workspace += 1


class _Generator(torch.Generator):
    """A generator on a GPU draws the same numbers as one on the CPU, which a real one does not."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.gpu = None if _place(device) == CPU else _place(device)


class _Stream:
    def __init__(self, machine, device=None):
        self.machine, self.device = machine, torch.device("cuda", _index(device))
        self.workspace = 0  # As in torch 2.13, it is replaced whenever one of the stream's graphs is freed.

    def record_event(self, event=None):
        event = event or _Event(self.machine)
        event.record(self)
        return event

    def wait_stream(self, other):
        """The streams share one order, so no work can overtake another's."""

    def synchronize(self):
        self.machine.wait()


class _Event:
    def __init__(self, machine, **_):
        self.machine, self.launched = machine, 0

    def record(self, stream=None):
        self.launched = self.machine.launched

    def query(self):
        return self.launched <= self.machine.finished

    def synchronize(self):
        self.machine.wait(self.launched)


@contextmanager
def _on_stream(stream):
    before = _thread.stream, _thread.current
    _thread.stream, _thread.current = stream, stream.device.index
    try:
        yield
    finally:
        _thread.stream, _thread.current = before


@contextmanager
def _capture(graph, pool=None, stream=None, capture_error_mode="global"):
    machine = graph.machine
    machine.wait()
    if not stream:
        stream = machine.default_capture_stream = machine.default_capture_stream or _Stream(machine)
    graph.stream, graph.workspace = stream, stream.workspace
    machine.pools.append(pool)
    with _on_stream(stream):
        _thread.graph = graph
        try:
            yield
        finally:
            _thread.graph = None
    if graph.voided:
        raise CudaRuleError("Another graph was freed during the capture, which voids it.")
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        while graph.saved:
            _, (storage, earlier) = graph.saved.popitem()
            storage.copy_(earlier)


def _functions(machine):
    """Return what replaces each function of `torch.cuda`. Libraries cache `is_available`, so it stays."""
    return {
        "set_device": lambda device: setattr(_thread, "current", _index(device)),
        "current_device": lambda: _thread.current,
        "get_device_name": lambda device=None: "Pretend GPU",
        "get_device_properties": lambda device=None: SimpleNamespace(
            name="Pretend GPU", total_memory=machine.memories[_index(device)], major=9, minor=0
        ),
        "mem_get_info": lambda device=None: (
            machine.memories[_index(device)] - machine.reserved - machine.others,
            machine.memories[_index(device)],
        ),
        "memory_reserved": lambda device=None: machine.reserved,
        "set_per_process_memory_fraction": lambda part, device: machine.fractions.__setitem__(
            _index(device), part
        ),
        "get_per_process_memory_fraction": lambda device=None: machine.fractions[_index(device)],
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: machine.wait(),
        "is_current_stream_capturing": lambda: _thread.graph is not None,
        "Stream": lambda device=None: _Stream(machine, device),
        "current_stream": lambda device=None: _thread.stream or _Stream(machine, device),
        "stream": _on_stream,
        "Event": lambda **settings: _Event(machine, **settings),
        "CUDAGraph": type("CUDAGraph", (_Graph,), {"machine": machine}),
        "graph": _capture,
        "graph_pool_handle": object,
    }


@contextmanager
def pretend_cuda(memories=(80e9, 80e9)):
    """Within this block `cuda` works, on this thread and new ones. Kernels use their references."""
    machine, run = Machine(memories), threading.Thread.run

    def run_with_modes(thread):
        with _Devices(machine), _Operators(machine):
            run(thread)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **_functions(machine)))
        stack.enter_context(patch.object(torch, "Generator", _Generator))
        stack.enter_context(patch.object(threading.Thread, "run", run_with_modes))
        stack.enter_context(patch.object(loading, "select_kernels", lambda placement: placement))
        stack.callback(select_device.reset, select_device.set(select_device.get()))
        stack.callback(setattr, _thread, "current", 0)
        stack.enter_context(_Devices(machine))
        stack.enter_context(_Operators(machine))
        yield machine
