"""Implements a mixture of SwiGLU experts, of which a softmax router chooses a few for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from omnibus_services.engine.kernels.swiglu import SWIGLU
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights


@dataclass(frozen=True)
class Routing:
    experts_per_token: int
    normalize: bool  # If true, the weights of a token's experts add up to 1.


class MixtureOfExperts:
    """Runs only the chosen experts where the host may read the choice.

    Elsewhere all experts run as one wide MLP, and the others get the weight 0, so that the shapes are static.
    """

    def __init__(self, weights: Weights, name: str, routing: Routing) -> None:
        self._routing, self._sparse = routing, weights.placement.can_sync
        self._router = weights.linear(f"{name}.gate")
        experts = [f"{name}.experts.{n}" for n in range(len(weights.take(f"{name}.gate.weight")))]
        groups = [[expert] for expert in experts] if self._sparse else [experts]
        self._experts = [_WideMLP(weights, group) for group in groups]
        shared = f"{name}.shared_experts"
        self._shared = _WideMLP(weights, [shared]) if f"{shared}.up_proj.weight" in weights else None

    def __call__(self, hidden: Tensor) -> Tensor:
        tokens = hidden.reshape(-1, hidden.shape[-1])
        scores = self._router(tokens).softmax(-1, dtype=torch.float32)
        gains, chosen = scores.topk(self._routing.experts_per_token)
        if self._routing.normalize:
            gains = gains / gains.sum(-1, keepdim=True)
        gains = gains.to(tokens.dtype)
        if self._sparse:
            total = torch.zeros_like(tokens)
            for expert in sorted(set(chosen.flatten().tolist())):
                rows, ranks = torch.where(chosen == expert)
                total.index_add_(0, rows, self._experts[expert](tokens[rows], gains[rows, ranks, None]))
        else:
            total = self._experts[0](tokens, gains.new_zeros(scores.shape).scatter_(1, chosen, gains))
        return (total.add_(self._shared(tokens)) if self._shared else total).view_as(hidden)


class _WideMLP:
    """Joins experts side by side, which gives the sum of their outputs."""

    def __init__(self, weights: Weights, experts: list[str]) -> None:
        self._up_proj = weights.linear(
            *(f"{name}.{part}_proj" for part in ("gate", "up") for name in experts)
        )
        down = torch.cat([weights.take(f"{name}.down_proj.weight") for name in experts], 1)
        self._down_proj = linear(down, None, weights.placement)
        self._swiglu = SWIGLU.choose(weights.placement)

    def __call__(self, tokens: Tensor, gains: Tensor | None = None) -> Tensor:
        """`gains` is [tokens, experts]."""
        inner = self._swiglu(self._up_proj(tokens))
        if gains is not None:
            inner.view(*gains.shape, -1).mul_(gains[..., None])
        return self._down_proj(inner)
