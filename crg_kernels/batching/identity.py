"""What decides an answer."""

from pathlib import Path
from typing import Any


def model_settings(model: str, config: Any, dtype: str, one_tile: bool) -> dict[str, Any]:
    """What tells these weights from others, without loading them."""
    dtype = str(config.dtype).removeprefix("torch.") if dtype == "auto" else dtype
    weights = sorted(Path(model).glob("*.safetensors"))
    files = [(x.name, x.stat().st_size, int(x.stat().st_mtime)) for x in weights]
    revision = files or getattr(config, "_commit_hash", None)
    return {"model": model, "revision": revision, "dtype": dtype, "one_tile": one_tile}
