"""Random bf16 models at real checkpoints' layer shapes, cut down to a few layers behind a tiny vision tower.

The layers that are kept have the checkpoint's mix of types, and their weights far exceed a last-level cache.
Route contrast gates from the first attention layer in the upper half. The hybrids' layers are ordered so
that this is half of the decoder, which is no less than in the checkpoint.
"""

from typing import NamedTuple

import torch
import transformers
from transformers.initialization import no_init_weights

from tests import tiny

SLIDING, FULL, DELTA_NET, CONV = "sliding_attention", "full_attention", "linear_attention", "conv"
_NOISE_LENGTH = 1_000_003  # A prime, so that no two rows of a weight are the same.


class Shapes(NamedTuple):
    checkpoint: str
    layers: int  # The checkpoint's,
    vocabulary: int  # likewise.
    kept_layers: int
    text: dict  # The rest of the text config, where it differs from transformers' defaults.


def _widths(hidden, mlp, heads, kv_heads):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _mrope(theta, section, **rest):
    return tiny.mrope(*section, rope_theta=theta, mrope_interleaved=True, **rest)


SHAPES = {
    "gemma3": Shapes(
        "google/gemma-3-4b-it",
        layers=34,
        vocabulary=262_208,
        kept_layers=6,
        text={
            **_widths(hidden=2560, mlp=10240, heads=8, kv_heads=4),
            "layer_types": [SLIDING] * 5 + [FULL],
            "sliding_window": 1024,
        },
    ),
    "gemma4": Shapes(
        "google/gemma-4-E2B-it",
        layers=35,
        vocabulary=262_144,
        kept_layers=10,
        text={
            **_widths(hidden=1536, mlp=6144, heads=8, kv_heads=1),
            "layer_types": ([SLIDING] * 4 + [FULL]) * 2,
            "num_kv_shared_layers": 5,  # The checkpoint has 20.
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
        },
    ),
    "paligemma2": Shapes(
        "google/paligemma2-3b-mix-224",
        layers=26,
        vocabulary=257_216,
        kept_layers=4,
        text={"model_type": "gemma2", **_widths(hidden=2304, mlp=9216, heads=8, kv_heads=4)},
    ),
    "qwen3_vl_moe": Shapes(
        "Qwen/Qwen3-VL-30B-A3B-Instruct",
        layers=48,
        vocabulary=151_936,
        kept_layers=4,
        text={
            **_widths(hidden=2048, mlp=6144, heads=32, kv_heads=4),
            **_mrope(5e6, (24, 20, 20)),
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "tie_word_embeddings": False,
        },
    ),
    "qwen3_5": Shapes(
        "Qwen/Qwen3.5-2B",
        layers=24,
        vocabulary=248_320,
        kept_layers=4,
        text={
            **_widths(hidden=2048, mlp=6144, heads=8, kv_heads=2),
            **_mrope(1e7, (11, 11, 10), partial_rotary_factor=0.25),
            "layer_types": [DELTA_NET, DELTA_NET, FULL, DELTA_NET],
            "linear_num_value_heads": 16,
        },
    ),
    "lfm2_vl": Shapes(
        "LiquidAI/LFM2-VL-1.6B",
        layers=16,
        vocabulary=65_536,
        kept_layers=8,
        text={
            "model_type": "lfm2",
            **_widths(hidden=2048, mlp=8192, heads=32, kv_heads=8),
            "layer_types": [CONV, CONV, FULL, CONV, FULL, CONV, FULL, CONV],
            "block_auto_adjust_ff_dim": False,
        },
    ),
}


def _config(name):
    """The vocabulary is cut as the layers are, so that the head keeps its share of a step."""
    shapes, family = SHAPES[name], tiny.FAMILIES[name]
    vocabulary = shapes.vocabulary * shapes.kept_layers // shapes.layers // 64 * 64
    text = shapes.text | {"num_hidden_layers": shapes.kept_layers, "vocab_size": vocabulary}
    vision, rest, hidden = dict(family.vision), dict(family.rest), text["hidden_size"]
    if "vocab_size_per_layer_input" in family.text:
        text["vocab_size_per_layer_input"] = vocabulary
    if "out_hidden_size" in vision:
        vision["out_hidden_size"] = hidden
    if "projection_dim" in rest:
        rest |= {"projection_dim": hidden, "hidden_size": hidden, "vocab_size": vocabulary}
    return getattr(transformers, family.config)(text_config=text, vision_config=vision, **rest)


def _fill(weight, noise):
    """Repeating one block of noise is many times quicker than drawing every entry."""
    for part in weight.view(-1).split(len(noise)):
        part.copy_(noise[: len(part)])


def model(name, device):
    with no_init_weights(), device:
        built = transformers.AutoModelForImageTextToText.from_config(_config(name), dtype=torch.bfloat16)
    built.tie_weights()
    built.eval().requires_grad_(False)
    torch.manual_seed(0)
    noise = torch.randn(_NOISE_LENGTH, dtype=torch.bfloat16, device=device)
    for weight in built.parameters():
        if weight.ndim == 1:
            weight.fill_(1)
        else:
            _fill(weight, noise * weight.shape[-1] ** -0.5)
    if "num_experts" in SHAPES[name].text:
        # With small embeddings all tokens would choose the same experts, for a sweep's rows to share.
        _fill(built.get_input_embeddings().weight, noise)
    built.generation_config.eos_token_id = None
    return built


def inputs(name, device):
    """A tiny image and one word."""
    return tiny.cast(tiny.inputs(name, ["it"]), device, torch.bfloat16)


def bytes_a_step(built):
    """The weights that one token reads: the head, the decoder without its tables, and the chosen experts."""
    text = built.config.get_text_config(decoder=True)
    total = built.get_output_embeddings().weight.nbytes
    for name, module in built.get_decoder().named_modules():
        if not isinstance(module, torch.nn.Embedding):
            share = text.num_experts_per_tok / text.num_experts if name.endswith(".experts") else 1
            total += share * sum(weight.nbytes for weight in module.parameters(recurse=False))
    return total
