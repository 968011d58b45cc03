import csv
import json
from types import SimpleNamespace

import pytest
import safetensors
import torch
import transformers

import crg_kernels
from crg_kernels.explain.layout import layout_of
from tests import checkpoint, tiny


def test_inspect_writes_the_answer_of_generate_in_three_formats(crg, photo, tmp_path):
    files = [tmp_path / f"trace.{kind}" for kind in ("html", "safetensors", "csv")]
    options = (photo, "--preset", "paper", "--layers", 1, 3, "--max-new-tokens", 24, "--json")
    record = json.loads(crg("inspect", *options, *(x for file in files for x in ("--output", file))).stdout)
    generated = json.loads(crg("generate", *options).stdout)
    assert record["pieces"] == generated["pieces"]
    assert record["grounding"] == pytest.approx(generated["grounding"], abs=1e-4)
    assert any(record["replaced"])
    with safetensors.safe_open(files[1], "pt") as file:
        assert file.metadata()["format_version"] == "2"
        visual, gates, conflicts = map(file.get_tensor, ("visual", "gates", "conflicts"))
    assert (conflicts[gates < 1] > 0).all()
    rows = list(csv.DictReader(files[2].read_text().splitlines()))
    assert [float(row["visual"]) for row in rows] == pytest.approx(visual.flatten().tolist(), rel=1e-5)
    assert "must end in" in crg("inspect", photo, "--output", tmp_path / "trace.pdf", model="none").stderr


def test_a_figure_holds_a_tokens_maps(photo, tmp_path):
    trace = crg_kernels.inspect(tiny.model(), checkpoint.processor(), photo, answer="the $\\x$ dog")
    figure = trace.figure(2)
    assert figure.axes[0].images[0].get_array().tolist() == trace.visual[2].T.tolist()
    figure.savefig(tmp_path / "maps.png")


def corner_of(layout, keys, chosen):
    """Where a map with all its weight on one key peaks, as shares of the photo."""
    spread = layout.spread(torch.eye(keys)[chosen : chosen + 1])[0]
    assert float(spread.sum()) == pytest.approx(1)
    row, column = divmod(int(spread.argmax()), spread.shape[1])
    left, top, right, bottom = layout.box
    return left + (right - left) * (column + 0.5) / spread.shape[1], top + (bottom - top) * (row + 0.5) / len(
        spread
    )


def test_llava_sees_the_middle_square_of_a_wide_photo():
    processor = SimpleNamespace(image_processor=transformers.CLIPImageProcessor())
    assert corner_of(layout_of("llava", 16, {}, processor, (200, 100)), 16, 3) == (0.25 + 0.5 * 7 / 8, 1 / 8)


@pytest.mark.parametrize(("x", "y"), [(0, 0), (5, 0), (0, 3), (4, 2)])
def test_qwens_keys_lie_where_its_processor_took_them_from(x, y):
    images, pixels = transformers.Qwen2VLImageProcessor(), torch.zeros(3, 4 * 28, 6 * 28, dtype=torch.uint8)
    pixels[:, 28 * y : 28 * y + 28, 28 * x : 28 * x + 28] = 255
    inputs = images(pixels, return_tensors="pt")
    layout = layout_of("qwen2_5_vl", 24, inputs, SimpleNamespace(image_processor=images), (168, 112))
    brightest = int(inputs["pixel_values"].view(24, -1).sum(1).argmax())
    assert corner_of(layout, 24, brightest) == pytest.approx(((x + 0.5) / 6, (y + 0.5) / 4))
