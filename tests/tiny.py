"""Small random models of each family, and prompts for them. Nothing is downloaded.

A prompt row is a string with a letter for each part: t is a text token, i an image and v a video.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

from crg_kernels import Calibration

PAD, EOS, IMAGE, VIDEO, OPEN, CLOSE, FIRST_WORD, VOCABULARY = 0, 1, 2, 3, 4, 5, 8, 160
WIDTH, SIDE, WINDOW = 48, 12, 7
ONE = ("ttitttt",)
PADDED = ("ttitttt", "titt")

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "max_position_embeddings": 4096,
    "pad_token_id": PAD,
    "bos_token_id": OPEN,
    "eos_token_id": EOS,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = TOWER | {"image_size": SIDE, "patch_size": 3}  # 16 patches
COARSE_VIT = VIT | {"patch_size": 6}  # 4 patches
SLIDING = {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"] * 2}
QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": OPEN,
    "vision_end_token_id": CLOSE,
}
QWEN_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 2, "spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN_NEWER_TOWER = QWEN_TOWER | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": WIDTH}
QWEN3_5_TOWER = QWEN_NEWER_TOWER | {"num_position_embeddings": 9}
QWEN3_TOWER = QWEN3_5_TOWER | {"deepstack_visual_indexes": [0]}


def mrope(*section, **extra):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 500.0,
            "mrope_section": list(section),
            **extra,
        }
    }


QWEN2_TEXT = mrope(2, 1, 1) | {"head_dim": 8}
QWEN3_TEXT = mrope(4, 2, 2, mrope_interleaved=True)


def plain(count):
    return {"pixel_values": torch.randn(count, 3, SIDE, SIDE)}


def sized(count):
    return plain(count) | {"image_sizes": torch.full((count, 2), SIDE)}


def tiled(count):
    return sized(count) | {"pixel_values": torch.randn(count, 2, 3, SIDE, SIDE)}


def per_row(count):
    return {"pixel_values": plain(count)["pixel_values"][None]}


def gridded(count):
    return {"pixel_values": torch.randn(count * 32, 24), "image_grid_thw": torch.tensor([[1, 8, 4]] * count)}


def gemma4_patches(count):
    places = torch.tensor([[x, y] for y in range(4) for x in range(4)])
    return {"pixel_values": torch.rand(count, 16, 27), "image_position_ids": places.repeat(count, 1, 1)}


def lfm2_patches(count):
    return {
        "pixel_values": torch.randn(count, 16, 27),
        "spatial_shapes": torch.full((count, 2), 4),
        "pixel_attention_mask": torch.ones(count, 16, dtype=torch.long),
    }


class Family(NamedTuple):
    config: str  # The class in transformers.
    text: dict
    vision: dict
    rest: dict
    tokens: int  # Placeholders for an image.
    images: Callable = plain
    types: str | None = None  # The input that marks tokens by kind.


INDEX, ID = {"image_token_index": IMAGE}, {"image_token_id": IMAGE}
ANY_RESOLUTION = INDEX | {"image_grid_pinpoints": [[SIDE, SIDE]]}
CLIP, SIGLIP = {"model_type": "clip_vision_model"}, {"model_type": "siglip_vision_model"}
LLAMA, QWEN2, MISTRAL = ({"model_type": name} for name in ("llama", "qwen2", "mistral"))
IDEFICS = (LLAMA, VIT, ID | {"scale_factor": 2, "pad_token_id": PAD}, 4, per_row)
QWEN = (QWEN_IDS, 8, gridded, "mm_token_type_ids")
PALIGEMMA = (
    COARSE_VIT | SIGLIP | {"vision_use_head": False},
    INDEX | {"projection_dim": WIDTH, "hidden_size": WIDTH, "vocab_size": VOCABULARY},
    4,
    plain,
    "prefix",
)
GEMMA2 = SLIDING | {"model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}
GEMMA4 = SLIDING | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 4,
    "final_logit_softcapping": 8.0,
}
DELTA_NET = mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5) | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

FAMILIES = {
    "llava": Family("LlavaConfig", LLAMA, VIT | CLIP, INDEX, 16),
    "llava_qwen3": Family(
        "LlavaConfig", {"model_type": "qwen3", "attention_bias": True}, VIT | CLIP, INDEX, 16
    ),
    "llava_next": Family(
        "LlavaNextConfig",
        MISTRAL | {"sliding_window": 2 * WINDOW},
        COARSE_VIT | CLIP,
        ANY_RESOLUTION,
        10,
        tiled,
    ),
    "llava_onevision": Family(
        "LlavaOnevisionConfig",
        QWEN2,
        COARSE_VIT | SIGLIP,
        ANY_RESOLUTION | {"video_token_index": VIDEO},
        10,
        tiled,
    ),
    "qwen2_vl": Family(
        "Qwen2VLConfig",
        QWEN2_TEXT,
        QWEN_TOWER | {"embed_dim": 16, "hidden_size": WIDTH, "mlp_ratio": 1},
        *QWEN,
    ),
    "qwen2_5_vl": Family(
        "Qwen2_5_VLConfig",
        QWEN2_TEXT,
        QWEN_NEWER_TOWER | {"window_size": 8, "fullatt_block_indexes": [0]},
        *QWEN,
    ),
    "qwen3_vl": Family("Qwen3VLConfig", QWEN3_TEXT, QWEN3_TOWER, *QWEN),
    "qwen3_vl_moe": Family("Qwen3VLMoeConfig", QWEN3_TEXT | EXPERTS, QWEN3_TOWER, *QWEN),
    "qwen3_5": Family("Qwen3_5Config", DELTA_NET, QWEN3_5_TOWER, *QWEN),
    "qwen3_5_moe": Family(
        "Qwen3_5MoeConfig",
        DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 24},
        QWEN3_5_TOWER,
        *QWEN,
    ),
    "idefics3": Family("Idefics3Config", *IDEFICS),
    "smolvlm": Family("SmolVLMConfig", *IDEFICS),
    "internvl": Family(
        "InternVLConfig",
        QWEN2,
        TOWER | {"image_size": [SIDE] * 2, "patch_size": [3, 3]},
        ID | {"downsample_ratio": 0.5},
        4,
    ),
    "mistral3": Family(
        "Mistral3Config",
        MISTRAL | {"sliding_window": None},
        VIT | {"model_type": "pixtral"},
        INDEX | {"spatial_merge_size": 2},
        4,
        sized,
    ),
    "gemma3": Family(
        "Gemma3Config",
        SLIDING | {"query_pre_attn_scalar": 20},
        VIT,
        INDEX | {"mm_tokens_per_image": 4, "boi_token_index": OPEN, "eoi_token_index": CLOSE},
        4,
        types="token_type_ids",
    ),
    "gemma4": Family(
        "Gemma4Config",
        GEMMA4,
        TOWER
        | {
            "num_key_value_heads": 2,
            "head_dim": 8,
            "patch_size": 3,
            "pooling_kernel_size": 2,
            "position_embedding_size": 4,
        },
        ID
        | {
            "audio_config": None,
            "video_token_id": VIDEO,
            "audio_token_id": 6,
            "boi_token_id": OPEN,
            "eoi_token_id": CLOSE,
        },
        4,
        gemma4_patches,
        "mm_token_type_ids",
    ),
    "paligemma": Family("PaliGemmaConfig", {"model_type": "gemma"}, *PALIGEMMA),
    "paligemma2": Family(
        "PaliGemmaConfig", GEMMA2 | {"query_pre_attn_scalar": 16, "sliding_window": 2 * WINDOW}, *PALIGEMMA
    ),
    "lfm2_vl": Family(
        "Lfm2VlConfig",
        {
            "model_type": "lfm2",
            "layer_types": ["conv", "full_attention"] * 2,
            "block_auto_adjust_ff_dim": False,
        },
        TOWER
        | {
            "model_type": "siglip2_vision_model",
            "patch_size": 3,
            "num_patches": 16,
            "vision_use_head": False,
        },
        ID | {"projector_hidden_size": 16, "downsample_factor": 2},
        4,
        lfm2_patches,
    ),
}


def model(name="llava", attention=None, **text):
    """An fp32 model that never stops by itself or proposes a special token. `text` changes its decoder."""
    family = FAMILIES[name]
    config = getattr(transformers, family.config)(
        text_config=TEXT | family.text | text, vision_config=dict(family.vision), **family.rest
    )
    torch.manual_seed(0)
    attention = attention or ("eager" if "attn_logit_softcapping" in family.text else "sdpa")
    built = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    built.eval().requires_grad_(False)
    for weight in built.parameters():  # Norms and biases start as constants, which would hide mistakes.
        if weight.min() == weight.max():
            weight += 0.15 * torch.randn_like(weight)
    built.get_output_embeddings().weight[:FIRST_WORD] *= 0.01
    built.generation_config.eos_token_id, built.generation_config.pad_token_id = None, PAD
    return built


def inputs(name="llava", rows=ONE, seed=0):
    """A left-padded batch. A row's words and images depend only on `seed` plus its index."""
    family, sequences, parts = FAMILIES[name], [], []
    for index, row in enumerate(rows):
        torch.manual_seed(seed + index)
        pieces = {"i": [OPEN, *[IMAGE] * family.tokens, CLOSE], "v": _video_tokens(name)}
        words = torch.randint(FIRST_WORD, VOCABULARY, (len(row),)).tolist()
        sequences.append(
            [token for part, word in zip(row, words, strict=True) for token in pieces.get(part, [word])]
        )
        if "i" in row:
            parts.append(family.images(row.count("i")))
        parts += [_video(name) for _ in range(row.count("v"))]
    ids = torch.tensor([[PAD] * (max(map(len, sequences)) - len(x)) + x for x in sequences])
    batch = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    for key in {key for part in parts for key in part}:
        pieces = [part[key] for part in parts if key in part]
        batch[key] = _stack_rows(pieces, rows) if family.images is per_row else torch.cat(pieces)
    if family.types == "prefix":
        batch["token_type_ids"] = torch.zeros_like(ids)
    elif family.types:
        batch[family.types] = (ids == IMAGE) + 2 * (ids == VIDEO)
    return batch


def _stack_rows(pieces, rows):
    found = iter(pieces)
    images = [next(found)[0] if "i" in row else pieces[0][0, :0] for row in rows]
    return torch.nn.utils.rnn.pad_sequence(images, batch_first=True)  # An all-zero image is padding.


def _video_tokens(name):
    if name == "llava_onevision":
        return [VIDEO] * 3
    return [OPEN, *[VIDEO] * 4, CLOSE] * 2 if name.startswith("qwen3") else [OPEN, *[VIDEO] * 8, CLOSE]


def _video(name):
    if name == "llava_onevision":
        return {"pixel_values_videos": torch.randn(1, 2, 3, SIDE, SIDE)}
    return {"pixel_values_videos": torch.randn(32, 24), "video_grid_thw": torch.tensor([[2, 4, 4]])}


def calibration(spread=0.0):
    """For LLaVA. With no spread, every new word is doubtful."""
    sizes = WIDTH, 3 * TEXT["num_attention_heads"]
    return Calibration("tiny", *(spread * torch.randn(size + 1) for size in sizes), 0.1)


def cast(batch, *target):
    """`batch` on another device or with its pixels in another dtype."""
    return dict(transformers.BatchFeature(batch).to(*target))


def device_map(first, second):
    """LLaVA's parts, with its layers taking turns between two places."""
    decoder = {"embed_tokens": first, "rotary_emb": first, "norm": second}
    decoder |= {f"layers.{index}": (first, second)[index % 2] for index in range(4)}
    places = {"model.vision_tower": first, "model.multi_modal_projector": first, "lm_head": second}
    return places | {f"model.language_model.{name}": place for name, place in decoder.items()}
