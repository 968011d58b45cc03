import numpy as np
import pytest
from PIL import ExifTags, Image

from crg_kernels import InputError
from crg_kernels.inputs.images import load_image


def distance(path, expected):
    loaded = load_image(path)
    assert (loaded.mode, loaded.size) == ("RGB", expected.size)
    return np.abs(np.asarray(loaded, float) - np.asarray(expected.convert("RGB"), float)).mean()


def test_a_rotated_phone_jpeg_is_upright(photo, tmp_path):
    upright, exif = Image.open(photo), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.jpg", exif=exif, quality=95)
    assert distance(tmp_path / "phone.jpg", upright) < 4


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.jpg"),
        ("CMYK", "a.jpg"),
        ("P", "a.gif"),
        ("1", "a.png"),
        ("LA", "a.png"),
        ("RGBA", "a.webp"),
        ("RGB", "a.bmp"),
    ],
)
def test_other_modes_and_formats(photo, tmp_path, mode, name):
    image = Image.open(photo).convert(mode)
    image.save(tmp_path / name, quality=95)
    assert distance(tmp_path / name, image) < 4


def test_sixteen_bit_grey(photo, tmp_path):
    grey = Image.open(photo).convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert distance(tmp_path / "deep.png", grey) < 1


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (4, 4)).save(tmp_path / "palette.png", transparency=0)
    for name in ("alpha.png", "palette.png"):
        assert distance(tmp_path / name, Image.new("RGB", (4, 4), "white")) == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "cannot identify"),
        (lambda path: path.write_text("<html>Not found</html>"), "cannot identify"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "truncated"),
        (lambda path: Image.new("F", (4, 4)).save(path, "TIFF"), "no fixed range"),
        (lambda path: Image.new("1", (14000, 14000)).save(path), "exceeds limit"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(photo, damage, cause):
    damage(photo)
    with pytest.raises(InputError, match=rf"photo\.png.*{cause}"):
        load_image(photo)
