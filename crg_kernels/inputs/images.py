"""Reading photos as a viewer shows them."""

from pathlib import Path

from PIL import Image, ImageOps

from crg_kernels.errors import InputError


def load_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            return as_shown(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read the image {path}: {cause}. Pass a whole JPEG, PNG or WebP file."
        ) from error


def as_shown(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with white behind whatever is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise InputError("its 32-bit samples have no fixed range")
    if image.mode.startswith("I;16"):  # `convert` would clip it to white.
        image = image.convert("I").point(lambda value: value / 257)
    layer = image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")
