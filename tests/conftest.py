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
    from triton.runtime import interpreter

    with pytest.MonkeyPatch.context() as patch:
        _allow_runtime_ranges(interpreter, patch)
        _patch_once_a_launch(interpreter, patch)
        yield


def _allow_runtime_ranges(interpreter, patch):
    """In range(), Triton 3.6's interpreter takes int() of a one-element array, which NumPy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


def _patch_once_a_launch(interpreter, patch):
    """The interpreter spends half its time patching triton.language again on every call of a helper."""
    launch, patch_language, done = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def fresh_launch(*args, **kwargs):
        done.clear()
        return launch(*args, **kwargs)

    def patch_if_new(function):
        if function.__module__ in done:
            return None
        done.add(function.__module__)
        return patch_language(function)

    patch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
    patch.setattr(interpreter, "_patch_lang", patch_if_new)
