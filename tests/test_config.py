import dataclasses

import pytest
import transformers

import crg_kernels as crg


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "Paper"},
        {"layers": (3, 1)},
        {"layers": (-1, 2)},
        {"layers": (1.5, 2)},
        {"layers": 3},
        {"layers": "12"},
        {"max_heads": -1},
        {"max_heads": True},
        {"gamma": 0},
        {"gamma": float("nan")},
        {"conflict_a": (0.9, 0.1)},
        {"conflict_b": (0, 2)},
        {"scope": "head"},
        {"objective": "yes"},
        {"trigger": "dog"},
        {"trigger": []},
        {"trigger": [3]},
        {"backend": "cuda"},
        {"lookahead": -1},
        {"lookahead": 65},
        {"decoder": None},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(crg.InputError, match=f"{next(iter(settings))} must be"):
        crg.CRGConfig(**settings)


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(crg.InputError, match="Did you mean max_heads"):
        crg.CRGConfig().replace(max_head=3)


def test_settings_are_frozen_and_hashable_even_from_lists():
    config = crg.CRGConfig(layers=[1, 2], conflict_a=[0, 1], trigger=["dog", "cat"])
    assert {config} == {crg.CRGConfig(layers=(1, 2), conflict_a=(0.0, 1.0), trigger={"cat", "dog"})}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.gamma = 1


def test_the_paper_preset():
    config = crg.CRGConfig(preset="paper")
    assert (config.max_heads, config.gamma, config.scope, config.trigger) == (11, 0.5, "range", "all")
    assert (config.conflict_a, config.conflict_b, config.objective) == ((0.5, 1), (0, 0.5), "token")
    assert not config.spares_answers


@pytest.mark.parametrize(
    ("kind", "count", "width", "expected"),
    [
        ("LlavaConfig", 32, 4096, (8, 18)),
        ("Qwen2_5_VLConfig", 28, 3584, (9, 16)),
        ("LlavaConfig", 40, 5120, (10, 24)),
        ("Idefics3Config", 30, 576, (8, 18)),
        ("Idefics3Config", 32, 960, (8, 19)),
        ("LlavaConfig", 1, 64, (0, 0)),
    ],
)
def test_default_layers(kind, count, width, expected):
    text = {
        "num_hidden_layers": count,
        "hidden_size": width,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    }
    layers = crg.CRGConfig().layer_range(getattr(transformers, kind)(text_config=text))
    assert (layers[0], layers[-1]) == expected
