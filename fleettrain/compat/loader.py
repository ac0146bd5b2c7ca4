"""Paddle's DataLoader iterator, and what its workers know of themselves."""

from typing import Any

from paddle.io.dataloader import worker


def shut_down(iterator: Any) -> None:
    """End the workers and the thread of an iterator, which has no public way to close."""
    iterator._thread_done_event.set()
    iterator._blocking_queue.close()
    iterator._try_shutdown_all()


class WatchedWorkerInfo(worker.WorkerInfo):
    """Notes in `asked` which of its fields have been read."""

    asked: set[str]

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers", "dataset"):
            self.asked.add(name)
        return super().__getattribute__(name)


def watch_worker_info(dataset: Any) -> None:
    """In a worker: make `get_worker_info()` watched, and its `dataset` the script's own."""
    fields = {**vars(worker.get_worker_info()), "dataset": dataset, "asked": set()}
    fields.pop("_WorkerInfo__initialized")
    worker._worker_info = WatchedWorkerInfo(**fields)
