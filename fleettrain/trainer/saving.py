"""Saving and loading a model. Only the main rank touches the disk."""

import os

from fleettrain.compat.tensors import view
from fleettrain.core.weights import set_weights
from fleettrain.trainer.run import Run


def save(run: Run, path: str | os.PathLike[str]) -> None:
    from fleettrain import storage

    def write() -> None:
        parts = run.engine.parts(with_optimizer=False)
        weights = {name: view(tensor) for name, tensor in run.state.model.state_dict().items()}
        storage.write(path, {"model": weights}, parts)

    with run.trained_weights():
        run.state.on_main(write)


def load(run: Run, path: str | os.PathLike[str]) -> None:
    from fleettrain import storage

    tree, parts = run.state.on_main(lambda: storage.read(path)) or ({"model": None}, ())
    set_weights(run.state.model, run.state.group.broadcast(tree["model"]))
    run.engine.load_parts(parts)
