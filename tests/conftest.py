import os
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import, and transformers imports Triton.


def pytest_collection_modifyitems(items):
    shard, shards = map(int, os.environ.get("CRG_TEST_SHARD", "0/1").split("/"))  # Set by the GPU check.
    items[:] = items[shard::shards]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def checkpoint_folder(tmp_path_factory):
    from tests import checkpoint

    return checkpoint.save(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def method(request, monkeypatch):
    """Makes the functions of `checks` run the method with which the test is parametrised."""
    from tests import checks

    monkeypatch.setattr(checks, "CONFIG", checks.METHODS[request.param])
    return checks.CONFIG.method


@pytest.fixture
def photo(tmp_path):
    """Different in every direction and channel, so that a rotation or a lost channel shows."""
    from PIL import Image

    ramp = Image.linear_gradient("L")
    Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")]).resize((48, 32)).save(
        tmp_path / "photo.png"
    )
    return tmp_path / "photo.png"


@pytest.fixture
def crg(checkpoint_folder):
    from typer.testing import CliRunner

    from crg_kernels.cli import app

    def run(command, *arguments, model=checkpoint_folder):
        options = ["--model", model, "--device", "cpu"] if model else []
        return CliRunner().invoke(app, [command, *map(str, [*options, *arguments])], catch_exceptions=False)

    return run


@pytest.fixture
def album(tmp_path):
    from tests import albums

    return albums.save(tmp_path / "album", 8)


@pytest.fixture(scope="session", autouse=True)
def _interpreter():
    if find_spec("triton") is None:
        yield
        return
    from tests import interpreter

    with pytest.MonkeyPatch.context() as patch:
        interpreter.amend(patch)
        yield
