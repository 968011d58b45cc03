"""The Triton backend launches fewer kernels than a layer has operations."""

import pytest
import torch

from tests import checks, tiny

pytest.importorskip("triton", reason="Triton is installed only on Linux")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(("name", "residual"), [("llava", "added_before"), ("gemma3", "added_after")])
def test_residuals_and_rope_are_folded_and_change_no_result(name, residual, monkeypatch):
    from crg_kernels.ops.triton import launcher

    calls, folded = [], launcher.folded

    def noting(region_calls):
        calls.extend(found := list(folded(region_calls)))
        return found

    monkeypatch.setattr(launcher, "folded", noting)
    model = tiny.model(name, num_hidden_layers=2, layer_types=["full_attention"] * 2).to(DEVICE)
    inputs, layers = tiny.cast(tiny.inputs(name, tiny.PADDED), DEVICE), {"layers": (1, 1)}
    got = checks.gated(model, inputs, 2, layers | {"decoder": "fused", "backend": "triton"})
    checks.assert_same(got, checks.reference(model, inputs, 2, layers))
    kernels = {call.kernel for call in calls}
    assert "rope_and_store" in kernels
    assert "store_entries" not in kernels
    assert any(residual in call.arguments for call in calls)
