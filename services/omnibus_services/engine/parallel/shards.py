"""Gives each rank its slices of a transformer: a part of the heads, the MLP and the vocabulary."""

import re
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from omnibus.errors import SetupError
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights


def heads_per_rank(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """Ranks that outnumber the KV heads each have a copy of one."""
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if ranks not in sizes:
        raise SetupError(
            f"A tensor-parallel size of {ranks} does not divide the model's {heads} heads and {kv_heads} "
            f"KV heads. Choose one of: {', '.join(map(str, sizes))}."
        )
    return heads // ranks, max(1, kv_heads // ranks)


class ShardedWeights(Weights):
    """Splits the first product of attention and of the MLP by its outputs, and the second by its inputs.

    So the ranks exchange nothing between the two, and sum the second's results.
    """

    def __init__(self, source: Path, placement: Placement, kv_heads: int) -> None:
        super().__init__(source, placement)
        self._kv_heads = kv_heads  # This counts those of the whole model.

    def take(self, name: str) -> Tensor:
        whole, group = self._map(name), self.placement.group
        if re.search(r"\.(q|gate|up)_proj\.", name):
            whole = whole.tensor_split(group.size)[group.rank]
        elif re.search(r"\.[kv]_proj\.", name):
            parts = min(group.size, self._kv_heads)
            whole = whole.tensor_split(parts)[group.rank * parts // group.size]
        elif re.search(r"\.(o|down)_proj\.weight", name):
            whole = whole.tensor_split(group.size, dim=1)[group.rank]
        elif re.search(r"\.(o|down)_proj\.bias", name) and group.rank:
            return torch.zeros_like(whole)  # The sum must have the bias once.
        return whole.clone()

    def linear(self, *names: str, scale: Tensor | None = None) -> Linear:
        layer, group = super().linear(*names, scale=scale), self.placement.group
        if names[0].endswith((".o_proj", ".down_proj")):
            return lambda hidden: group.all_reduce(layer(hidden))
        return layer

    def head(self, name: str) -> Linear:
        """Each rank computes some of the logits. The last slice is padded to the size of the others."""
        whole, group = self._map(f"{name}.weight"), self.placement.group
        vocab_size, rows = len(whole), -(-len(whole) // group.size)
        own = whole[group.rank * rows :][:rows]
        layer = linear(pad(own, (0, 0, 0, rows - len(own))), None, self.placement)
        return lambda hidden: group.all_gather(layer(hidden))[:, :vocab_size].contiguous()
