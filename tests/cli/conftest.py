import pytest
from PIL import Image
from typer.testing import CliRunner

from crg_kernels.cli import app


@pytest.fixture
def photo(tmp_path):
    """Different in every direction and channel, so that a rotation or a lost channel shows."""
    ramp = Image.linear_gradient("L")
    Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")]).resize((48, 32)).save(
        tmp_path / "photo.png"
    )
    return tmp_path / "photo.png"


@pytest.fixture
def crg(checkpoint_folder):
    def run(command, *arguments, model=checkpoint_folder):
        options = ["--model", model, "--device", "cpu"] if model else []
        return CliRunner().invoke(app, [command, *map(str, [*options, *arguments])], catch_exceptions=False)

    return run
