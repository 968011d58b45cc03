"""The launches of a mixture of experts."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from crg_kernels.ops.triton import experts
from crg_kernels.ops.triton.launcher import ALL_REGISTERS, Launcher, view

# An expert is read once for each tile of rows. Without tensor cores, the operands must fit in registers.
_MOST_ROWS = {True: 64, False: 16}  # By whether the product runs on the tensor cores.
_TILES = {  # By that, and by whether the product is transposed. Each reads runs of 128 bytes or more.
    (True, False): {"STEP": 128, "BLOCK": 32},
    (True, True): {"STEP": 64, "BLOCK": 64},
    (False, False): {"STEP": 32, "BLOCK": 16},
    (False, True): {"STEP": 16, "BLOCK": 32},
}
_SUM_BLOCK = 512


class ExpertLaunches(Launcher):
    def choose_experts(self, scores: Tensor, scales: Tensor | None, chosen: Tensor, weights: Tensor) -> None:
        args = view(scores), scales, view(chosen), view(weights)
        meta = {"EXPERTS": scores.shape[1], "CHOICES": chosen.shape[1], "num_warps": 1}
        self.launch(experts.choose, (len(scores),), scores.device, *args, **meta)

    def choose_experts_backward(
        self, grad: Tensor, scores: Tensor, scales: Tensor | None, chosen: Tensor, out: Tensor
    ) -> None:
        args = view(grad), view(scores), scales, view(chosen), view(out)
        meta = {"EXPERTS": scores.shape[1], "CHOICES": chosen.shape[1]}
        self.launch(experts.choose_backward, (len(scores),), scores.device, *args, **meta)

    def expert_linear(self, x: Tensor, weight: Tensor, chosen: Tensor, out: Tensor) -> None:
        self._expert_product(x, weight, chosen, out, transposed=False, accumulate=False)

    def expert_linear_backward(
        self, grad: Tensor, weight: Tensor, chosen: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        self._expert_product(grad, weight, chosen, out, transposed=True, accumulate=accumulate)

    def _expert_product(
        self, x: Tensor, weight: Tensor, chosen: Tensor, out: Tensor, transposed: bool, accumulate: bool
    ) -> None:
        (rows, choices), width = chosen.shape, out.shape[2]
        is_summed = out.shape[1] < choices
        products = out.new_empty((rows, choices, width), dtype=torch.float32) if is_summed else out
        on_tensor_cores = self.card(x.device).has_tensor_cores_for(x.dtype)
        tile = _TILES[on_tensor_cores, transposed]
        height = min(max(next_power_of_2(rows), 16), _MOST_ROWS[on_tensor_cores])
        shape = {"CHOICES": choices, "WIDTH": width}
        self.launch(
            experts.product,
            (rows * choices, cdiv(width, tile["BLOCK"])),
            x.device,
            *(view(x), view(weight), view(chosen), view(products), rows),
            DEPTH=x.shape[2],
            TRANSPOSED=transposed,
            ACCUMULATE=accumulate and not is_summed,
            ROWS=height,
            **shape | tile | ALL_REGISTERS,
        )
        if is_summed:
            grid, args = (rows, cdiv(width, _SUM_BLOCK)), (view(products), view(out))
            self.launch(
                experts.sum_choices, grid, x.device, *args, ACCUMULATE=accumulate, BLOCK=_SUM_BLOCK, **shape
            )
