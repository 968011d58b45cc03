"""Gates by |Δtxt|. Try `crg generate photo.jpg --method examples.own_method:LargestText`."""

import torch

import crg_kernels as crg


class LargestText(crg.RouteGating):
    def gates(self, effects):  # [..., layer, head, 2]: (Δvis, Δtxt) in, (g_vis, g_txt) out.
        sizes = effects[..., 1].abs().flatten(-2)
        ranks = sizes.argsort(descending=True).argsort().view(effects.shape[:-1])
        gates = torch.ones_like(effects)
        gates[..., 1] = torch.where(ranks < self.max_heads, 0.5, 1.0)
        return gates
