"""Running the product and the reference, and comparing them."""

import torch

import crg_kernels as crg

CONFIG = crg.CRGConfig(preset="paper", layers=(1, 3), max_heads=4)
DECODERS = ["fused", "general"]
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_routes": True}


def gated(model, inputs, steps=10, settings=None, **options):
    with crg.enable(model, config=CONFIG, **settings or {}):
        return model.generate(**inputs, max_new_tokens=steps, **EVERYTHING | options)


def reference(model, inputs, steps=10, settings=None, **options):
    config = CONFIG.replace(**settings or {})
    return crg.reference.generate(model, inputs, config, steps, return_dict_in_generate=True, **options)


def stock(model, inputs, steps=10, **options):
    return model.generate(
        **inputs, max_new_tokens=steps, return_dict_in_generate=True, output_logits=True, **options
    )


def logits_of(output):
    return output.logits if isinstance(output.logits, torch.Tensor) else torch.stack(output.logits, 1)


def relative_error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def assert_same(got, expected, rows=slice(None), tolerance=1e-4):
    """The same new tokens, logits, effects and gates in `rows` of `got`. Prompts may differ in padding."""
    steps = logits_of(expected).shape[1]
    assert logits_of(got).shape[1] == steps
    assert got.sequences[rows, -steps:].tolist() == expected.sequences[:, -steps:].tolist()
    assert relative_error(logits_of(got)[rows], logits_of(expected)) < tolerance
    ours, theirs = (getattr(output, "routes", output) for output in (got, expected))
    both = [torch.stack([routes.visual, routes.text], -1) for routes in (ours, theirs)]
    assert relative_error(both[0][rows], both[1]) < tolerance
    torch.testing.assert_close(ours.gates[rows], theirs.gates, check_dtype=False)


def assert_identical(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    assert torch.equal(logits_of(got), logits_of(expected))


def assert_close_on_the_same_tokens(model, inputs, tolerance, settings=None):
    """In low precision a sign can flip, so the reference is fed our tokens and the effects are compared."""
    got = gated(model, inputs, 6, settings)
    emitted, proposals = iter(got.sequences[:, -6:].T), iter(got.routes.proposals.T.repeat_interleave(2, 0))
    expected = reference(
        model, inputs, 6, choose=lambda *_: next(proposals), on_token=lambda _: next(emitted)
    )
    assert relative_error(got.routes.visual, expected.visual) < tolerance
    assert relative_error(got.routes.text, expected.text) < tolerance
    assert (got.routes.gates < 1).any()


def cache_of(output):
    return output[crg.models.caches.CACHE_KEY]


def with_cache(cache):
    return {crg.models.caches.CACHE_KEY: cache}


def state_of(model):
    """Everything about a model that `enable` might leave changed."""
    return (
        [
            (
                name,
                type(module),
                sorted(name for name in vars(module) if "capturing" not in name),
                id(vars(module).get("config")),
                len(module._forward_pre_hooks),
            )
            for name, module in model.named_modules()
        ],
        model.config.to_dict(),
        [(x.requires_grad, x.grad, x.data_ptr()) for x in model.parameters()],
    )
