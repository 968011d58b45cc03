"""The bodies of the tests of a mixture of experts. A case's groups are the choices of a row."""

import torch

from tests.ops import reference
from tests.ops.harness import compare


def choices(make, rows, experts, count):
    """Few experts, so that rows share them."""
    scores = torch.rand((rows, experts), generator=make.generator)
    return scores.topk(count).indices.int().to(make.device)


def check_choose_experts(target, dtype, case):
    make, weights = case.makers(target, dtype)
    count, experts = case.groups, case.groups + min(case.width, 130)
    scores, grad = make.normal(case.rows, experts, std=2.0), make.normal(case.rows, count)
    scores[0, -1] = scores[0, 0] = scores[0].max()  # A tie.
    by_rank = [sorted(range(experts), key=lambda e, row=row: -row[e]) for row in scores.tolist()]
    expected = torch.tensor(by_rank, device=target.device)[:, :count]

    def mixture(scores, scales):
        return scores.gather(1, expected).softmax(1) * scales[expected]

    def backward(grad, scores, scales):
        return reference.gradient(lambda x: mixture(x, scales), grad, scores)

    for scales in (None, weights.normal(experts)):
        chosen = torch.full_like(expected, -1, dtype=torch.int32)
        out, d_scores = make.nan(*grad.shape), make.nan(*scores.shape)
        target.kernels.choose_experts(scores, scales, chosen, out)
        target.kernels.choose_experts_backward(grad, scores, scales, chosen, d_scores)
        assert chosen.tolist() == expected.tolist()
        scales = torch.ones_like(scores[0]) if scales is None else scales
        compare("weights", out, mixture, scores, scales)
        compare("d_scores", d_scores, backward, grad, scores, scales, cancelled=1.0)

    target.kernels.choose_experts(
        make.nan(*scores.shape), None, chosen, out
    )  # A padding row may hold anything.
    assert all(len(set(row) & set(range(experts))) == count for row in chosen.tolist())
    assert out.isnan().all()
    make.assert_margins_untouched()


def check_expert_linear(target, dtype, case):
    make, weights = case.makers(target, dtype)
    count, features = case.groups, 37
    chosen = choices(make, case.rows, count + 1, count)
    weight = weights.normal(count + 2, features, case.width, std=case.width**-0.5)
    weight[-1] = torch.nan  # No row has chosen it.

    for inputs, outputs in ((1, count), (count, 1)):
        x, grad = make.normal(case.rows, inputs, case.width), make.normal(case.rows, outputs, features)

        def forward(x, weight, outputs=outputs):
            products = (weight[chosen.long()] @ x[..., None])[..., 0]
            return products if outputs == count else products.sum(1, keepdim=True)

        def backward(grad, x, weight, start=0, forward=forward):
            return reference.gradient(lambda x: forward(x, weight), grad, x) + start

        out, dx, total = make.nan(*grad.shape), make.nan(*x.shape), make.holding(x)
        target.kernels.expert_linear(x, weight, chosen, out)
        target.kernels.expert_linear_backward(grad, weight, chosen, dx)
        target.kernels.expert_linear_backward(grad, weight, chosen, total, accumulate=True)
        compare("expert_linear", out, forward, x, weight)
        compare("expert_linear_backward", dx, backward, grad, x, weight)
        compare("expert_linear_backward +=", total, backward, grad, x, weight, x)
    make.assert_margins_untouched()


EXPERT_CHECKS = [check_choose_experts, check_expert_linear]
