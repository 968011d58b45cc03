"""A method as a user writes one."""

import torch

import crg_kernels as crg


class ByTextEffect(crg.Method):
    """Turns down the text route of each layer's heads with the largest |Δtxt|."""

    heads: int = 2
    gate: float = 0.0

    def gates(self, effects):
        gates = torch.ones_like(effects)
        gates[..., 1].scatter_(-1, effects[..., 1].abs().topk(self.heads).indices, self.gate)
        return gates
