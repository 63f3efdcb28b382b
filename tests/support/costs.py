"""Counts the kernels that code would launch on a GPU and the bytes that they would move, on the meta device.

A kernel reads each input once and writes each output once. One that picks from a table or a cache moves only
what it picks.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.triton_kernels import on_launch

# On a GPU each of these is one kernel. Outside inference mode, torch decomposes them before they are counted.
_FUSED = {"linear", "rms_norm", "layer_norm", "scaled_dot_product_attention"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_GATHERS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add_", "index_copy_", "index_fill_", "index_put_", "scatter_", "scatter_add_"}
_OVERWRITES = {"copy_", "fill_", "zero_"}


class Cost(TorchDispatchMode):
    """Both counters are by the name of the torch operator or the Triton function."""

    def __init__(self, keys):
        super().__init__()
        self.launches, self.bytes = Counter(), Counter()
        self._keys = keys

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name, keywords = operator.overloadpacket.__name__, keywords or {}
        if name not in _FUSED:
            with self:
                if (result := operator.decompose(*arguments, **keywords)) is not NotImplemented:
                    return result
        result = operator(*arguments, **keywords)
        inputs = _on_device([arguments, {key: value for key, value in keywords.items() if key != "out"}])
        outputs = _on_device(result)
        is_view = operator.is_view or name == "_unsafe_view"
        if outputs and not is_view and name not in _ALLOCATIONS:
            if name in _GATHERS:
                inputs = [*outputs, *_on_device(arguments[1:])]
            elif name in _SCATTERS:
                inputs, outputs = inputs[1:], inputs[-1:]
            elif name in _OVERWRITES:
                inputs = inputs[1:]
            self._add(name, sum(map(_size, inputs + outputs)))
        return result

    def add_launch(self, launch):
        self._add(launch.name, launch_bytes(launch, self._keys))

    def _add(self, name, size):
        self.launches[name] += 1
        self.bytes[name] += size


@contextmanager
def count_cost(keys=()):
    """Yield the block's `Cost`. `keys` has each row's length in the KV cache, which meta tensors lack."""
    with Cost(keys) as cost, on_launch(cost.add_launch):
        yield cost


def launch_bytes(launch, keys):
    """Return the bytes that a Triton launch moves. Attention's partial results count in full."""
    named = launch.named
    sizes = {name: _size(value) for name, value in named.items() if isinstance(value, torch.Tensor)}
    if launch.name == "_add_norm" and "residual" in sizes:
        sizes["hidden"] *= 2
    elif launch.name == "_rotate_and_store":
        kv_heads, head = named["NUM_KV_HEADS"], sizes["heads"] // named["heads"].shape[2]
        sizes |= {"heads": 2 * (named["NUM_HEADS"] + kv_heads) * head, "table": 0}
        sizes["kv"] = 3 * kv_heads * head if "kv" in sizes else 0  # It reads the values, and writes both.
    elif launch.name == "_penalise":  # This counts every row as one with penalties and a bias.
        for name in ("output_counts", "in_prompt", "bias", "banned"):
            sizes[name] = _size(named[name][0]) * len(named["slots"])
    elif launch.name == "_attend":
        if named["table"] is None:  # A depth transformer's positions are a slice of 0, 1, 2 and so on.
            keys = [named["positions"].storage_offset() + named["tokens"]] * len(named["slots"])
        assert keys, "Attention's cost depends on the rows' lengths."
        per_key = _size(named["kv"][0, :, :, 0])
        sizes |= {"kv": sum(min(length, named["window"]) for length in keys) * per_key, "table": 0}
    return sum(sizes.values())


def _on_device(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.is_meta]


def _size(tensor):
    """A dimension that is broadcast takes no memory."""
    return (
        torch.Size(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride).numel()
        * tensor.itemsize
    )
