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
    assert (
        crg.CRGConfig(preset="paper")
        == crg.CRGConfig(method="gating")
        == crg.CRGConfig(method=crg.RouteGating())
    )
    assert crg.CRGConfig(preset="paper").method.settings == {
        "layers": None,
        "max_heads": 11,
        "gamma": 0.5,
        "conflict_a": (0.5, 1),
        "conflict_b": (0, 0.5),
        "scope": "range",
        "objective": "token",
        "trigger": "all",
        "spare_yes_no": False,
    }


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
    assert crg.RouteGating().default_layers(getattr(transformers, kind)(text_config=text)) == expected


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "verify"),
        ({"layers": (1, 2)}, "verify"),
        ({"contrast": 0}, "contrast"),
        ({"evidence": 1}, "contrast"),
        ({"max_heads": 0}, "gating"),
        ({"trigger": "first", "layers": (1, 2)}, "gating"),
        ({"alpha": 2}, "vcd"),
        ({"boost": 1}, "pai"),
        ({"share": 0.3, "gamma": 1}, "random-heads"),
    ],
    ids=str,
)
def test_a_setting_selects_its_method_and_is_never_ignored(settings, name):
    for config in (crg.CRGConfig(**settings), crg.CRGConfig(lookahead=2).replace(**settings)):
        assert config.method.name == name
        assert {setting: getattr(config, setting) for setting in settings} == settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"contrast": 1, "gamma": 0.7}, "contrast to contrast, gamma to gating"),
        ({"contrast": 0, "max_heads": 3}, "different methods"),
        ({"preset": "paper", "evidence": 1}, "gating has no setting 'evidence'"),
        ({"preset": "paper", "method": "vcd"}, "is for gating"),
        ({"method": "none", "gamma": 1}, "none has no setting 'gamma'"),
        ({"method": "gate"}, "Choose from verify, contrast, gating"),
        ({"method": "json:JSONDecoder"}, "not a subclass"),
        ({"method": "no_such_module:Mine"}, "Cannot load"),
        ({"method": "pai+vcd"}, "second prompt of its own"),
    ],
    ids=str,
)
def test_settings_of_two_methods_are_an_error(settings, message):
    with pytest.raises(crg.InputError, match=message):
        crg.CRGConfig(**settings)


def test_settings_beside_an_instance_apply_to_a_copy_of_it():
    class Mine(crg.RouteGating):
        strength: float = 1.0

    mine = Mine(strength=2)
    config = crg.CRGConfig(method=mine, gamma=0.7)
    assert (config.method, config.method.name, mine.gamma) == (Mine(strength=2, gamma=0.7), "Mine", 0.5)
    assert crg.CRGConfig(method=mine).method is mine
    with pytest.raises(crg.InputError, match="strength must be a valid number"):
        crg.CRGConfig(method=mine, strength="much")


@pytest.mark.parametrize(
    ("version", "settings"),
    [
        (2, {"method": "gating", "spare_yes_no": True}),
        (1, {"preset": None, "contrast": 0.0, "evidence": 0.75, "max_heads": 11}),
        (1, {}),
    ],
)
def test_a_preset_file_loads_and_explicit_settings_override_it(tmp_path, version, settings):
    own = {"layers": [1, 2], "gamma": 0.7, "conflict_a": None}
    stored, path = crg.CRGConfig(**own), tmp_path / "mine.json"
    path.write_text(json.dumps({"format_version": version, "settings": settings | own}), encoding="utf-8-sig")
    assert crg.CRGConfig(preset=path) == crg.CRGConfig(preset=str(path)) == stored
    changed = crg.CRGConfig(lookahead=2).replace(preset=path, gamma=0.4)
    assert changed == stored.replace(gamma=0.4, lookahead=2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 3, "settings": {}}', "format_version is 3"),
        ('{"format_version": 1, "settings": {"gama": 1}}', "Did you mean gamma"),
        ('{"format_version": 1, "settings": {"preset": "mine.json"}}', "preset must be null"),
        ('{"format_version": 2, "settings": {"method": "os:system"}}', "method must be one of"),
        ('{"format_version": 1,\n"settings": {', "line 2"),
    ],
)
def test_a_bad_preset_file_is_explained(tmp_path, text, cause):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(crg.InputError, match=rf"mine\.json.*{cause}"):
        crg.CRGConfig(preset=tmp_path / "mine.json")
