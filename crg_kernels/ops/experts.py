"""The contract of the kernels for a mixture of experts, in which each row chooses K of E experts."""

import torch
from torch import Tensor

from crg_kernels.ops.precision import upcast


class ExpertKernels:
    """A part of `Kernels`."""

    def choose_experts(self, scores: Tensor, scales: Tensor | None, chosen: Tensor, weights: Tensor) -> None:
        """From the router's scores [N, E]:

        chosen   [N, K] int32  the experts with the highest scores, best first, and the lower index in a tie
        weights  [N, K]        the softmax of their scores, times their `scales` [E]
        """
        chosen.copy_(scores.sort(dim=1, descending=True, stable=True).indices[:, : chosen.shape[1]])
        weights.copy_(_shares(scores, chosen) * _scales_of(scales, chosen))

    def choose_experts_backward(
        self, grad: Tensor, scores: Tensor, scales: Tensor | None, chosen: Tensor, out: Tensor
    ) -> None:
        """out [N, E] = the gradient of the scores, from that of the weights [N, K]."""
        shares = _shares(scores, chosen)
        weighted = shares * _scales_of(scales, chosen) * grad
        d_chosen = weighted - shares * weighted.sum(1, keepdim=True)
        out.zero_().scatter_(1, chosen.long(), d_chosen.to(out.dtype))

    def expert_linear(self, x: Tensor, weight: Tensor, chosen: Tensor, out: Tensor) -> None:
        """out[n, k] = x[n, k] @ weight[chosen[n, k]].T, for x [N, K, I], weight [E, O, I] and out [N, K, O].

        No row may choose an expert twice. An x of [N, 1, I] goes to all of a row's experts,
        and an out of [N, 1, O] takes the sum over them.
        """
        out.copy_(_products(x, weight.mT, chosen).sum_to_size(out.shape))

    def expert_linear_backward(
        self, grad: Tensor, weight: Tensor, chosen: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        """out (+)= the gradient of `expert_linear` with respect to x."""
        dx = _products(grad, weight, chosen).sum_to_size(out.shape)
        out.copy_(dx + out if accumulate else dx)


def _shares(scores: Tensor, chosen: Tensor) -> Tensor:
    return upcast(scores).gather(1, chosen.long()).softmax(1)


def _scales_of(scales: Tensor | None, chosen: Tensor) -> Tensor | float:
    return 1.0 if scales is None else scales.index_select(0, chosen.flatten()).view(chosen.shape)


def _products(x: Tensor, matrices: Tensor, chosen: Tensor) -> Tensor:
    """One choice at a time, as each copies a matrix for every row."""
    inputs = upcast(x).expand(-1, chosen.shape[1], -1).split(1, 1)
    products = [
        part @ matrices.index_select(0, experts).to(part.dtype)
        for part, experts in zip(inputs, chosen.unbind(1), strict=True)
    ]
    return torch.cat(products, 1)
