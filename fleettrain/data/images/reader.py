"""What the image readers share: batches of augmented images, decoded ahead on threads."""

import copy
import inspect
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, TypedDict, TypeVar

import numpy as np
from typing_extensions import Self

from fleettrain.core import seeding
from fleettrain.cpu.cores import own_cores
from fleettrain.data.digests import file_digest, signature, spread
from fleettrain.data.images import crops
from fleettrain.data.images.canvas import Canvas
from fleettrain.data.images.file import ImageFile
from fleettrain.data.images.splitting import held_out
from fleettrain.data.plan import EMPTY, Allocate, Batch, Plan, Reader
from fleettrain.data.sampler import ShardSampler
from fleettrain.errors import ConfigError, DataError, check_counts
from fleettrain.utils.log import say

T = TypeVar("T")

_MAX_THREADS = 16  # beyond this they only queue for the interpreter
_ROWS_PER_TASK = 8
_BATCHES_AHEAD = 2
_UNSET: Any = object()
_MEASURED_FILES, _OPENED_FILES = 20_000, 128  # for a fingerprint


class ImageOptions(TypedDict, total=False):
    """The keywords that both image readers take."""

    augment: bool
    flip: bool
    transform: Callable[..., Any] | None
    mean: Sequence[float]
    std: Sequence[float]
    skip_bad: bool
    threads: int | None


_REMEDY = ". Replace or remove the file, or pass skip_bad=True"


class Images(Reader):
    """Image files and their labels. See docs/images.md for the options."""

    _listed = False  # whether the order of the rows is given, and not that of their names

    def __init__(
        self,
        paths: list[str],
        labels: Sequence[int] | np.ndarray | None,
        size: int,
        *,
        augment: bool = True,
        flip: bool = True,
        transform: Callable[..., Any] | None = None,
        mean: Sequence[float] = crops.IMAGENET_MEAN,
        std: Sequence[float] = crops.IMAGENET_STD,
        skip_bad: bool = False,
        threads: int | None = None,
    ) -> None:
        if not isinstance(size, int) or size < 1:
            raise ConfigError(f"size must be the side of a square in pixels, not {size!r}")
        if np.shape(mean) != (3,) or np.shape(std) != (3,) or min(std) <= 0 or max(mean) > 1:
            raise ConfigError("mean and std take three numbers each, for RGB scaled to 0..1")
        self.size, self.augment, self.flip, self.mean, self.std = size, augment, flip, mean, std
        self.transform = transform
        self.threads = threads or min(own_cores(), _MAX_THREADS)
        self.paths = paths
        self.labelled = labels is not None
        self.labels = np.array(labels if labels is not None else [-1] * len(paths))
        self._own_labels = self.labels  # as they are before `follow`
        self._rows = np.arange(len(paths))  # which of those that were given
        self.skipped: dict[str, str] = {}
        if skip_bad:
            self._drop_bad_images()

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def num_classes(self) -> int:
        """How many outputs a classifier of these images needs: the largest label plus one."""
        return int(self.labels.max()) + 1

    def split(
        self, fraction: float, *, seed: int = 0, val_transform: Callable[..., Any] | None = _UNSET
    ) -> tuple[Self, Self]:
        """Two readers, for training and validation. The second is never augmented.

        Each class is split in the same proportion, and keeps at least one image for training.

        Args:
            fraction: the part of the images that goes to validation, such as 0.1.
            seed: decides which ones, alike in every process.
            val_transform: for a reader with a `transform`, the one for validation, or None for
                the standard crop.

        Example:
            train, val = ImageFolder("pets").split(0.1)
        """
        check_counts(0, seed=seed)
        if not isinstance(fraction, float | np.floating) or not 0 < fraction < 1:
            raise ConfigError(f"split takes a fraction between 0 and 1, not {fraction!r}")
        if val_transform is _UNSET and self.transform is not None:
            raise ConfigError(
                "The transform may augment, which validation must not. Give split a "
                "val_transform=: the same function, another, or None for the standard crop."
            )
        held = held_out(self._own_labels, fraction, np.random.default_rng(seed or 0))
        if not held.any():
            raise DataError(
                "No image can go to validation: each class needs one for training. "
                "Add images, or train without a split."
            )
        # Each follows a vocabulary by itself.
        shared = {id(value): value for value in (self.paths, self.transform)}
        train, val = copy.deepcopy(self, dict(shared)), copy.deepcopy(self, dict(shared))
        train._narrow(np.flatnonzero(~held))
        val._narrow(np.flatnonzero(held))
        val.augment, val.transform = False, None if val_transform is _UNSET else val_transform
        return train, val

    def row_names(self) -> dict[str, Sequence[Any]]:
        return {"path": self.paths}

    def vocabulary(self) -> dict[str, Any]:
        if self.transform is not None:  # which an export cannot hold
            return {}
        mean, std = ([float(value) for value in each] for each in (self.mean, self.std))
        return {"pictures": {"format": "pictures", "size": self.size, "mean": mean, "std": std}}

    def fingerprint(self) -> dict[str, Any]:
        rows = spread(len(self.paths), _MEASURED_FILES).tolist()
        # By size and not by name, which may change.
        files = [(int(self._own_labels[row].sum()), _size(self.paths[row]), row) for row in rows]
        ranked = sorted(files)
        opened = [ranked[index] for index in spread(len(ranked), _OPENED_FILES)]
        heads = [
            (label, size and file_digest(self.paths[row], 8192)) for label, size, row in opened
        ]
        return {
            "the labels": signature([self._own_labels]),
            "the images": signature([sorted(heads), [size for _, size, _ in ranked]]),
            **({"the order of the images": signature(files)} if self._listed else {}),
        }

    def count(self) -> int:
        return len(self.paths)

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        return self._epoch(plan, None)

    def _device_batches(self, plan: Plan, allocate: Allocate) -> Generator[Batch, None, None]:
        stock = getattr(self.batches, "__func__", None) is Images.batches  # not a script's own
        return self._epoch(plan, allocate) if stock else self.batches(plan)

    def _epoch(self, plan: Plan, allocate: Allocate | None) -> Generator[Batch, None, None]:
        if plan.training and not self.labelled:
            raise DataError(
                f"images such as {self.paths[0]} have no labels to train on. "
                "Put them in one sub-folder for each class, or label them in a list"
            )
        shares = ShardSampler(len(self.paths), plan)
        threaded = self.transform is None or _takes_rng(self.transform)
        fill = self._fill_on_threads if threaded else self._fill_in_turn
        canvases = (Canvas(len(rows), self.size, self.mean, self.std, allocate) for rows in shares)
        with self._pool() as pool:
            for rows, canvas in zip(shares, fill(pool, shares, canvases, plan), strict=True):
                images = canvas.finished()
                data = (images, self.labels[rows]) if self.labelled else (images,)
                yield Batch(data, len(rows)) if len(rows) else EMPTY

    @contextmanager
    def _pool(self) -> Iterator[Executor]:
        pool = ThreadPoolExecutor(self.threads, thread_name_prefix="fleettrain-images")
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)

    def _fill_on_threads(
        self, pool: Executor, shares: ShardSampler, canvases: Iterator[Canvas], plan: Plan
    ) -> Iterator[Canvas]:
        def fill(rows: np.ndarray, canvas: Canvas, first: int) -> None:
            for place, row in enumerate(rows.tolist(), first):
                if self.transform is None:
                    rng = plan.rng(row) if plan.training and self.augment else None
                    canvas.put_pixels(place, self._standard(row, rng))
                else:
                    self._transform(row, self._whole(row), canvas, place, rng=plan.rng(row))

        def start(rows: np.ndarray, canvas: Canvas) -> tuple[Canvas, list[Future[None]]]:
            step = max(1, min(_ROWS_PER_TASK, len(rows) // self.threads))
            firsts = range(0, len(rows), step)
            return canvas, [pool.submit(fill, rows[n : n + step], canvas, n) for n in firsts]

        for canvas, tasks in _ahead(map(start, shares, canvases), _BATCHES_AHEAD):
            for task in tasks:
                task.result()
            yield canvas

    def _fill_in_turn(
        self, pool: Executor, shares: ShardSampler, canvases: Iterator[Canvas], plan: Plan
    ) -> Iterator[Canvas]:
        """Only decode on threads: a transform's global generators cannot serve two rows at once."""
        tasks = (pool.submit(self._whole, row) for row in chain.from_iterable(shares))
        decoded = _ahead(tasks, 4 * self.threads)  # few, as these are full size
        for rows, canvas in zip(shares, canvases, strict=True):
            with seeding.generators_kept():
                for place, row in enumerate(rows.tolist()):
                    plan.seed_globals(seeding.ROW, row)
                    self._transform(row, next(decoded).result(), canvas, place)
            yield canvas

    def _standard(self, row: int, rng: np.random.Generator | None) -> np.ndarray:
        """The usual crop of one image: random with `rng`, and central without."""
        with _reading(self.paths[row]):
            image = ImageFile(self.paths[row])
            small = min(self.size, image.height, image.width) <= crops.SMALL
            if small or rng is None:
                box = crops.evaluation_box(image.height, image.width, self.size)
            else:
                box = crops.random_box(image.height, image.width, rng)
            pixels = crops.resize(image.crop(box, self.size), self.size)
        if rng is None:
            return pixels
        if small:
            pixels = crops.random_shift(pixels, rng)
        return crops.mirror(pixels) if self.flip and rng.random() < 0.5 else pixels

    def _whole(self, row: int, at_least: int | None = None) -> np.ndarray:
        with _reading(self.paths[row]):
            image = ImageFile(self.paths[row])
            return image.crop((0, 0, image.height, image.width), at_least)

    def _transform(
        self, row: int, pixels: np.ndarray, canvas: Canvas, place: int, **extra: Any
    ) -> None:
        assert self.transform is not None
        try:
            result = np.asarray(self.transform(pixels, **extra))
        except Exception as error:
            raise DataError(
                f"{self.paths[row]}: the transform raised {error!r}. "
                "It must take a uint8 RGB array [height, width, 3]"
            ) from error
        shape = 3, self.size, self.size
        if result.dtype == np.uint8 and result.shape[2:] == (3,) and result.size:
            canvas.put_pixels(place, crops.resize(result, self.size))
        elif result.dtype.kind == "f" and result.shape == shape:
            canvas.put_floats(place, result)
        else:
            raise DataError(
                f"{self.paths[row]}: the transform gave {result.dtype} {list(result.shape)}. It "
                f"must give uint8 [height, width, 3], or floats {list(shape)} to match `size`."
            )

    def _drop_bad_images(self) -> None:
        """Check every image now, so that all ranks and epochs agree on what the rows are."""

        def fault(row: int) -> str | None:
            try:
                self._whole(row, at_least=1)
            except DataError as error:
                return str(error).removesuffix(_REMEDY)
            return None

        total = len(self.paths)
        with self._pool() as pool:
            tasks = (pool.submit(fault, row) for row in range(total))
            faults = [task.result() for task in _ahead(tasks, 4 * self.threads)]
        self.skipped = {path: why for path, why in zip(self.paths, faults, strict=True) if why}
        good = [row for row in range(total) if faults[row] is None]
        if self.skipped:
            first = next(iter(self.skipped.values()))
            if not good:
                raise DataError(
                    f"none of the {total} images can be read. The first is {first}. Check the paths"
                )
            say(f"skipping {total - len(good)} bad images of {total}. The first is {first}")
        self._narrow(np.array(good))

    def _narrow(self, rows: np.ndarray) -> None:
        self.paths, self._rows = [self.paths[row] for row in rows.tolist()], self._rows[rows]
        self.labels, self._own_labels = self.labels[rows], self._own_labels[rows]


def _size(path: str) -> int:
    with suppress(OSError):  # reading the image says what is wrong
        return os.path.getsize(path)
    return 0


def _takes_rng(transform: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(transform).parameters
    except ValueError:  # compiled functions, such as OpenCV's, have no signature
        return False


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # decoders raise nearly any type on damaged input
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path}: cannot read the image: {cause}{_REMEDY}") from error


def _ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield `items`, having always taken `count` more, which starts the work behind them."""
    items = iter(items)
    waiting = deque(islice(items, count))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    yield from waiting
