import dataclasses
import json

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
        {"contrast": -1},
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
    layers = crg.CRGConfig("paper").layer_range(getattr(transformers, kind)(text_config=text))
    assert (layers[0], layers[-1]) == expected


@pytest.mark.parametrize(
    "settings", [{"preset": "paper"}, {"max_heads": 11}, {"trigger": "all"}, {"contrast": 0}], ids=str
)
def test_a_setting_of_head_gating_chooses_that_method(settings):
    assert crg.CRGConfig(layers=(1, 2)).contrast > 0
    for config in (crg.CRGConfig(**settings), crg.CRGConfig().replace(**settings)):
        assert config.gates_heads
        assert config.contrast == 0
        assert crg.CRGConfig(**dataclasses.asdict(config)) == config == config.replace(lookahead="auto")
    assert not crg.CRGConfig(max_heads=0).intervenes


@pytest.mark.parametrize("settings", [{"preset": "paper"}, {"gamma": 0.7}], ids=str)
def test_contrast_does_not_mix_with_head_gating(settings):
    with pytest.raises(crg.InputError, match="instead of head gating"):
        crg.CRGConfig(contrast=1, **settings)


def test_a_preset_file_loads_and_explicit_settings_override_it(tmp_path):
    stored = crg.CRGConfig(layers=(1, 2), gamma=0.7, conflict_a=None)
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"format_version": 1, "settings": stored.method}), encoding="utf-8-sig")
    assert crg.CRGConfig(preset=path) == crg.CRGConfig(preset=str(path)) == stored
    changed = crg.CRGConfig(lookahead=2, max_heads=3).replace(preset=path, gamma=0.4)
    assert changed == stored.replace(gamma=0.4, lookahead=2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2, "settings": {}}', "format_version is 2"),
        ('{"format_version": 1, "settings": {"gama": 1}}', "Did you mean gamma"),
        ('{"format_version": 1, "settings": {"preset": "mine.json"}}', "not a preset"),
        ('{"format_version": 1,\n"settings": {', "line 2"),
    ],
)
def test_a_bad_preset_file_is_explained(tmp_path, text, cause):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(crg.InputError, match=rf"mine\.json.*{cause}"):
        crg.CRGConfig(preset=tmp_path / "mine.json")
