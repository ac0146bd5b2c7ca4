"""Loading JPEG files as augmented 224 px batches, against `paddle.io.DataLoader` with workers."""

import time
from itertools import cycle, islice

import numpy as np

from benchmarks import harness

ROWS, BATCH, SIZE = 1920, 32, 224


def write_photos(folder, count=100):
    """Synthetic files with the size and entropy of ImageNet's: 500 x 375, about 105 KB."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(rng.integers(40, 216, (12, 16, 3), np.uint8))
        pixels = coarse.resize((500, 375)) + rng.normal(0, 4, (375, 500, 1))
        path = folder / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=96, subsampling=0)
    return folder


def photo_list(options, rows):
    """Write a list of `rows` lines that repeats the files of --photos, or synthetic ones."""
    from fleettrain.data import ImageFolder

    folder = options.photos or options.scratch / "photos"
    photos = ImageFolder(folder if options.photos or folder.exists() else write_photos(folder))
    lines = islice(cycle(zip(photos.paths, photos.labels, strict=True)), rows)
    path = options.scratch / f"photos-{rows}.txt"
    path.write_text("".join(f"{name} {label}\n" for name, label in lines))
    return str(path)


def paddle_loader(path, batch_size, workers):
    """The same augmentation as a Paddle user writes it. Normalising arrays beats `ToTensor`."""
    import cv2
    import paddle
    from paddle.vision import transforms

    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE),
            transforms.RandomHorizontalFlip(),
            transforms.Transpose(),
            transforms.Normalize([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
        ]
    )

    class Photos(paddle.io.Dataset):
        def __init__(self):
            with open(path) as lines:
                self.rows = [line.rsplit(maxsplit=1) for line in lines]

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, row):
            name, label = self.rows[row]
            return transform(cv2.cvtColor(cv2.imread(name), cv2.COLOR_BGR2RGB)), int(label)

    return paddle.io.DataLoader(Photos(), batch_size=batch_size, shuffle=True, num_workers=workers)


def drain(batches):
    """Time one epoch of tensors. The mean of a few pixels shows that both sides load alike."""
    start, samples = time.perf_counter(), []
    for images in batches():
        # A strided view would copy, and keep, the whole batch.
        samples.append(images[:, :, SIZE // 2, SIZE // 2].contiguous().numpy())
    seconds, pixels = time.perf_counter() - start, np.concatenate(samples)
    return {
        "seconds": seconds,
        "images": len(pixels),
        "images_per_s": len(pixels) / seconds,
        "mean": float(pixels.mean()),
    }


def with_fleettrain(path):
    from fleettrain.compat.tensors import wrap
    from fleettrain.data import ImageList
    from fleettrain.data.plan import Plan

    plan = Plan(BATCH, shuffle=True, training=True)
    return drain(lambda: (wrap(batch.data[0]) for batch in ImageList(path).batches(plan)))


def with_data_loader(path):
    from fleettrain.cpu.cores import own_cores

    loader = paddle_loader(path, BATCH, own_cores())
    return drain(lambda: (images for images, _ in loader))


def comparisons(options):
    title = f"JPEG loading, {ROWS} {'photos' if options.photos else 'synthetic photos'}"
    if not harness.wanted(options, title):
        return
    arguments = {"path": photo_list(options, ROWS)}
    yield harness.Comparison(
        title,
        [
            harness.Side("fleettrain", with_fleettrain, arguments),
            harness.Side("paddle.io.DataLoader, cv2", with_data_loader, arguments, target=2),
        ],
        same={"images": 0, "mean": 0.1},
    )


if __name__ == "__main__":
    harness.main(comparisons)
