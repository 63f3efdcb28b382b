"""Implements token embeddings."""

from torch import Tensor
from torch.nn.functional import embedding

from omnibus_services.engine.loading.device import Placement


class Embedding:
    """A lookup is exact in the checkpoint's own dtype, so a CPU keeps the table in that dtype."""

    def __init__(self, rows: Tensor, placement: Placement) -> None:
        self.rows = rows if placement.device.type == "cpu" else placement.put(rows)
        self._dtype = placement.dtype

    def __call__(self, indexes: Tensor) -> Tensor:
        return embedding(indexes, self.rows).to(self._dtype)
