"""Random 7B models as people load them, and a tokenizer for them. Nothing is downloaded."""

import string
from itertools import product

import tokenizers
import torch
import transformers

IMAGE = 7
# Hidden size, MLP size, layers, query heads, KV heads, vocabulary.
DECODERS = {
    "LLaVA-1.5-7B": (4096, 11008, 32, 32, 32, 32064),
    "Qwen2.5-VL-7B": (3584, 18944, 28, 28, 4, 152064),
}
SMALL_DECODER = (256, 256, 3, 2, 1, 1024)


def tokenizer():
    """Every token opens a content word."""
    words = ["▁" + "".join(letters) for letters in product(string.ascii_lowercase, repeat=3)]
    vocabulary = {word: index for index, word in enumerate(["<unk>", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


def model_and_inputs(name, sizes, device):
    """The named model's decoder behind a one-layer vision tower, and a prompt with 576 visual tokens."""
    keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    text = dict(zip(keys, sizes, strict=True)) | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    ids = torch.tensor([[1, *range(20, 24), *[IMAGE] * 576, *range(30, 50)]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    tower = {"hidden_size": 64, "intermediate_size": 64}
    if name.startswith("LLaVA"):
        tower |= {
            "model_type": "clip_vision_model",
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 336,
            "patch_size": 14,
        }
        config = transformers.LlavaConfig(
            text_config=text | {"model_type": "llama"}, vision_config=tower, image_token_index=IMAGE
        )
        inputs["pixel_values"] = torch.randn(1, 3, 336, 336)
    else:
        tower |= {"depth": 1, "num_heads": 1, "out_hidden_size": sizes[0], "fullatt_block_indexes": [0]}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, image_token_id=IMAGE)
        inputs |= {"pixel_values": torch.randn(48 * 48, 1176), "image_grid_thw": torch.tensor([[1, 48, 48]])}
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    with device:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    return model.eval().requires_grad_(False), dict(
        transformers.BatchFeature(inputs).to(device, torch.bfloat16)
    )


def with_lora(model):
    """Unmerged adapters of rank 16 on all of the decoder's projections."""
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*language_model.*_proj")
    peft.get_peft_model(model, config).eval()
    return model.requires_grad_(False)


def quantised(model, kind):
    """The decoder's linear layers in "nf4" with double quantisation, or in "int8"."""
    from bitsandbytes import nn

    decoder = model.get_decoder()
    for name in [name for name, module in decoder.named_modules() if type(module) is torch.nn.Linear]:
        plain = decoder.get_submodule(name)
        shape = plain.in_features, plain.out_features, plain.bias is not None
        if kind == "nf4":
            layer = nn.Linear4bit(*shape, compute_dtype=model.dtype, quant_type="nf4", device="meta")
            weight = nn.Params4bit(plain.weight.data, quant_type="nf4", module=layer)
        else:
            layer = nn.Linear8bitLt(*shape, has_fp16_weights=False, threshold=6.0, device="meta")
            weight = nn.Int8Params(plain.weight.data, requires_grad=False)
        layer.weight = weight.to(plain.weight.device)  # This quantises it.
        layer.bias = plain.bias
        decoder.set_submodule(name, layer.eval())
    return model
