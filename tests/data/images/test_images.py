import random
import threading
from functools import partial

import cv2
import numpy as np
import psutil
import pytest
from paddle.vision import transforms
from PIL import Image

from fleettrain.data import ImageFolder
from fleettrain.data.images import crops
from fleettrain.data.plan import EMPTY, Plan
from fleettrain.errors import ConfigError, DataError
from tests.data.images.pictures import UNSCALED, epoch, picture, save

ROWS = 11


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """One picture in every class, so that a label is a row number and only augmentation differs."""
    root = tmp_path_factory.mktemp("images")
    for row in range(ROWS):
        save(root / f"{row:02}/a.jpg", picture(128, 160))
    return root


def noisy(image, rng):
    return image ^ rng.integers(8, size=image.shape, dtype=np.uint8)


PADDLE_TRANSFORM = transforms.Compose(
    [
        transforms.RandomResizedCrop(72),  # draws from both `random` and `np.random`
        transforms.ColorJitter(0.4, 0.4),
        transforms.ToTensor(),
    ]
)
AUGMENTATIONS = {
    "imagenet": {"size": 72},
    "small": {"size": 32},
    "own generator": {"size": 72, "transform": noisy},
    "global generators": {"size": 72, "transform": PADDLE_TRANSFORM},
}


def test_evaluation_is_the_usual_normalised_centre_crop(root):
    images, labels = epoch(ImageFolder(root, size=112))
    pixels = np.asarray(Image.open(root / "00/a.jpg"))[8:120, 24:136]
    expected = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert (images.dtype, labels.dtype, labels.tolist()) == ("float32", "int64", [*range(ROWS)])
    np.testing.assert_allclose(images[3], expected.transpose(2, 0, 1), atol=0.02)


@pytest.mark.parametrize("kind", AUGMENTATIONS)
def test_augmentation_depends_only_on_seed_epoch_and_row(root, kind):
    def read(threads=1, world_size=1, **plan):
        reader = ImageFolder(root, threads=threads, **AUGMENTATIONS[kind])
        found = {}
        for rank in range(world_size):
            images, rows = epoch(reader, training=True, rank=rank, world_size=world_size, **plan)
            assert not found.keys() & set(rows)
            found |= {row: image.tobytes() for row, image in zip(rows, images, strict=True)}
        return found

    first = read()
    assert len(set(first.values())) >= ROWS - 1
    assert read(threads=3, world_size=3, batch=5, shuffle=True) == first
    assert read(start=8) == {row: first[row] for row in (8, 9, 10)}
    for other in (read(seed=1), read(epoch=1)):
        assert sum(other[row] == first[row] for row in first) <= 1


def test_a_transform_leaves_the_global_generators_as_they_were(root):
    def draws(between):
        random.seed(1)
        np.random.seed(1)
        return [(random.random(), np.random.rand()) for _ in between]

    reader = ImageFolder(root, size=72, transform=PADDLE_TRANSFORM)
    assert draws(reader.batches(Plan(4))) == draws(range(3))


def test_augmentation_can_be_switched_off(root):
    plain = epoch(ImageFolder(root, size=72, augment=False), training=True)[0]
    assert np.array_equal(plain, epoch(ImageFolder(root, size=72), seed=5)[0])


@pytest.mark.parametrize("flip", [True, False])
def test_small_images_are_shifted_a_little_and_mirrored_only_with_flip(tmp_path, flip):
    dot = np.zeros((32, 32), np.uint8)
    dot[16, 10] = 255
    save(tmp_path / "a/a.png", Image.fromarray(dot), "PNG")
    reader = ImageFolder(tmp_path, size=32, flip=flip, **UNSCALED)
    assert np.array_equal(epoch(reader)[0][0, 0], dot)
    images = [epoch(reader, training=True, epoch=n)[0][0, 0] for n in range(150)]
    rows, columns = np.concatenate([np.argwhere(image) for image in images]).T
    assert set(rows) == set(range(12, 21))
    assert set(columns) == set(range(6, 15)) | (set(range(17, 26)) if flip else set())


def test_random_boxes_stay_inside_and_cover_the_standard_range():
    rng = np.random.default_rng(0)
    for height, width in rng.integers(1, 300, size=(500, 2)).tolist():
        top, left, rows, columns = crops.random_box(height, width, rng)
        assert 0 <= top < top + rows <= height and 0 <= left < left + columns <= width
    _, _, rows, columns = np.array([crops.random_box(500, 500, rng) for _ in range(2000)]).T
    area, ratio = rows * columns / 500**2, rows / columns
    assert (area.min(), area.max()) == pytest.approx((0.08, 1), abs=0.03)
    assert (ratio.min(), ratio.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.01)


def test_a_transform_that_gives_bytes_is_resized_and_normalised(root):
    reader = ImageFolder(root, size=8, transform=lambda image: np.full_like(image, 51)[::-1])
    expected = (0.2 - np.array(crops.IMAGENET_MEAN)) / crops.IMAGENET_STD
    np.testing.assert_allclose(epoch(reader)[0][0, :, 3, 3], expected, rtol=1e-5)


def test_an_opencv_function_is_a_transform(root):
    plain, mirrored = (
        epoch(ImageFolder(root, size=32, transform=transform, **UNSCALED))[0]
        for transform in (np.copy, partial(cv2.flip, flipCode=1))
    )
    np.testing.assert_allclose(mirrored[..., ::-1], plain, atol=1.01)


@pytest.mark.parametrize(
    ("transform", "message"),
    [(lambda image: image / 255, r"float64 \[128, 160, 3\].*\[3, 8, 8\]"), (int, "raised")],
)
def test_a_wrong_transform_is_explained(root, transform, message):
    with pytest.raises(DataError, match=rf"00/a\.jpg: the transform.*{message}"):
        epoch(ImageFolder(root, size=8, transform=lambda image: transform(image)))


def test_a_rank_without_rows_still_gets_every_pass(root):
    batches = list(ImageFolder(root, size=8).batches(Plan(5, rank=2, world_size=3)))
    assert [batch.rows for batch in batches] == [1, 1, 0] and batches[-1] is EMPTY


@pytest.mark.parametrize("kind", ["imagenet", "global generators"])
def test_only_threads_are_used_and_closing_ends_them(root, kind):
    def resources():
        process = psutil.Process()
        shared = {m.path for m in process.memory_maps() if m.path.startswith("/dev/shm")}
        return shared, set(process.children()), process.num_fds()

    threads, before = set(threading.enumerate()), resources()
    batches = ImageFolder(root, **AUGMENTATIONS[kind]).batches(Plan(2))
    held = next(batches)
    assert resources()[:2] == before[:2]  # so the size of /dev/shm cannot matter
    assert not np.shares_memory(held.data[0], next(batches).data[0])
    batches.close()
    assert set(threading.enumerate()) <= threads and resources()[2] <= before[2]


@pytest.fixture
def damaged(tmp_path):
    good = save(tmp_path / "a/good.jpg").read_bytes()
    save(tmp_path / "c/good.jpg")
    (tmp_path / "b").mkdir()
    for name, data in {"cut": good[:-200], "empty": b"", "page": b"<html>404</html>"}.items():
        (tmp_path / f"b/{name}.jpg").write_bytes(data)
    (tmp_path / "b/vanished.jpg").symlink_to("nowhere")
    return tmp_path


def test_a_bad_image_is_an_error_with_its_path(damaged):
    with pytest.raises(DataError, match=r"b/cut\.jpg: cannot read the image: .*premature end"):
        epoch(ImageFolder(damaged))


def test_skipping_is_opt_in_and_counted(damaged, capsys):
    reader = ImageFolder(damaged, skip_bad=True)
    assert "skipping 4 bad images of 6" in capsys.readouterr().err
    causes = ["premature end", "is empty", "not an image", "No such file"]
    assert all(cause in why for cause, why in zip(causes, reader.skipped.values(), strict=True))
    assert (reader.count(), epoch(reader)[1].tolist()) == (2, [0, 2])
    with pytest.raises(DataError, match="none of the 4 images"):
        ImageFolder(damaged / "b", skip_bad=True)


@pytest.mark.parametrize("options", [{"size": (8, 8)}, {"mean": (124, 116, 104)}, {"std": 1}])
def test_wrong_options_are_refused(root, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        ImageFolder(root, **options)
