"""Emulates CUDA graphs on a CPU.

As on a GPU, a capture records tensor operations and the tensors that they touched. A replay runs no Python of
the model's: it repeats those operations on the same memory, and overwrites the same results.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []
        self.pool = None
        self.replays = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            raise RuntimeError(f"{operator} reads a value back from the device, which cannot be captured.")
        self.operations.append((operator, arguments, keywords or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operator, arguments, keywords, captured in self.operations:
            results = tree_leaves(operator(*arguments, **keywords))
            for target, result in zip(tree_leaves(captured), results, strict=True):
                if target.data_ptr() != result.data_ptr():  # A view is already up to date.
                    target.copy_(result)


@contextmanager
def emulate_cuda_graphs(monkeypatch):
    """Runners that are built within this block capture graphs, which are added to the yielded list."""
    graphs = []

    def capture(graph, pool):
        graph.pool = pool
        graphs.append(graph)
        return graph

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", True)
        patch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
        patch.setattr(torch.cuda, "graph", capture)
        patch.setattr(torch.cuda, "graph_pool_handle", object)
        yield graphs
