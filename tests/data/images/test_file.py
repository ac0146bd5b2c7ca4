import random
import struct

import numpy as np
import pytest
from PIL import Image

from fleettrain.data import ImageFolder
from fleettrain.data.images import file as image_file
from fleettrain.data.images.file import ImageFile
from fleettrain.errors import DataError
from tests.data.images.pictures import epoch, picture, save


def whole(path):
    image = ImageFile(path)
    return image.crop((0, 0, image.height, image.width))


def distance(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize(
    "options",
    [{"subsampling": n} for n in (0, 1, 2)] + [{"progressive": True}, {"restart_marker_rows": 1}],
    ids=str,
)
def test_a_partly_decoded_crop_equals_that_part_of_the_whole(tmp_path, options, capfd):
    noise = np.random.default_rng(0).integers(256, size=(203, 157, 3), dtype=np.uint8)
    path = save(tmp_path / "a.jpg", Image.fromarray(noise), **options)
    image, rng = ImageFile(path), random.Random(0)
    assert distance(whole(path), Image.open(path)) < 0.5
    for _ in range(60):
        shrink = rng.choice([1, 2, 4, 8])
        full = image.crop((0, 0, 203, 157), 157 // shrink)
        top, left, side = rng.randrange(130), rng.randrange(90), 64
        expected = full[top // shrink :, left // shrink :][: side // shrink, : side // shrink]
        assert np.array_equal(image.crop((top, left, side, side), side // shrink), expected)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("height", "width"), [(1, 1), (8, 8), (9, 13), (17, 400), (401, 23)])
@pytest.mark.parametrize("at_least", [1, 2, 4, 11])
def test_shrinking_while_decoding_keeps_the_picture(tmp_path, height, width, at_least):
    path = save(tmp_path / "a.jpg", Image.new("RGB", (width, height), (200, 90, 30)))
    pixels = ImageFile(path).crop((0, 0, height, width), at_least)
    assert min(pixels.shape[:2]) >= min(at_least, height, width)
    assert np.abs(pixels - np.array([200, 90, 30])).max() <= 3


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[("JPEG", mode) for mode in ("L", "CMYK")],
        *[("PNG", mode) for mode in ("RGBA", "LA", "P", "1")],
        *[("BMP", "L"), ("GIF", "P"), ("TIFF", "RGB"), ("WEBP", "RGB"), ("PPM", "RGB")],
    ],
)
def test_every_kind_of_file_named_jpeg_gives_rgb(tmp_path, kind, mode):
    source = picture().convert(mode)
    pixels = whole(save(tmp_path / "a.JPEG", source, kind, quality=95))
    assert pixels.dtype == np.uint8
    assert distance(pixels, source.convert("RGB")) < 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path, kind):
    grey = picture().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert distance(whole(save(tmp_path / "a.png", deep, kind)), grey.convert("RGB")) == 0


@pytest.mark.parametrize("order", "<>")
def test_a_photo_taken_sideways_is_turned_upright(tmp_path, order):
    exif = Image.Exif()
    exif.endian, exif[0x0112] = order, 6
    sideways = picture().transpose(Image.Transpose.ROTATE_90)
    assert distance(whole(save(tmp_path / "a.jpg", sideways, exif=exif, quality=95)), picture()) < 3


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data + b"a trailer",
        lambda data: data[:-2],
        lambda data: data[:-2] + bytes(40) + data[-2:],
        lambda data: data[:20] + bytes(3) + data[20:],
        lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\3"),
    ],
    ids=["trailer", "no end marker", "padding", "gap in the header", "unknown version"],
)
def test_harmless_oddities_change_nothing(tmp_path, change):
    path = save(tmp_path / "a.jpg")
    expected = whole(path)
    path.write_bytes(change(path.read_bytes()))
    assert distance(whole(path), expected) < 0.5


def test_a_truncated_file_fails_even_if_the_crop_is_there(tmp_path):
    path = save(tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="premature end"):
        ImageFile(path).crop((0, 0, 8, 8))


def test_a_hole_in_the_data_is_not_painted_over(tmp_path):
    path = save(tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-600] + b"\xff\xd9")
    with pytest.raises(ValueError, match="premature end"):
        whole(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_the_pixel_limit_is_checked_in_the_header(tmp_path, side):
    jpeg = save(tmp_path / "a.jpg").read_bytes()
    claims = jpeg.replace(struct.pack(">BHH", 8, 96, 128), struct.pack(">BHH", 8, side, side))
    for data in (claims, b"P6 %d %d 255\n" % (side, side)):
        (tmp_path / "b").write_bytes(data)
        with pytest.raises(ValueError, match="limit of 80,000,000 pixels"):
            ImageFile(tmp_path / "b")


def test_the_file_size_limit(tmp_path):
    with open(tmp_path / "a.jpg", "wb") as file:
        file.truncate(image_file.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 512 MiB"):
        ImageFile(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore")
def test_damage_anywhere_gives_an_image_or_a_data_error(tmp_path):
    path, rng, outcomes = tmp_path / "class/a.jpg", random.Random(0), set()
    files = [save(path, picture(40, 40), kind).read_bytes() for kind in ("JPEG", "PNG", "GIF")]
    reader = ImageFolder(tmp_path, size=8)
    for _ in range(300):
        data = bytearray(rng.choice(files))
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 50])] = rng.randbytes(1)
        path.write_bytes(data)
        try:
            outcomes.add(epoch(reader)[0].shape)
        except DataError as error:
            outcomes.add(str(path) in str(error))
    assert outcomes == {(1, 3, 8, 8), True}
