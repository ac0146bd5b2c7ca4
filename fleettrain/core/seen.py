"""What the model's inputs have looked like, for export."""

from typing import Any

from fleettrain.utils import tree


class SeenInputs:
    """The latest inputs, and the sizes that never changed in inputs like them."""

    def __init__(self) -> None:
        self.example: Any = None
        #: For each leaf of `example`, its sizes after the first axis. -1 is one that has varied.
        self.sizes: list[list[int]] = []

    def add(self, inputs: Any) -> None:
        self.example = inputs
        sizes = [list(getattr(leaf, "shape", ()))[1:] for leaf in tree.leaves(inputs)]
        if sizes != self.sizes:
            self.sizes = common_sizes(sizes, self.sizes)


def common_sizes(sizes: list[list[int]], others: list[list[int]]) -> list[list[int]]:
    """`sizes`, with -1 where `others` differ. Inputs of another form have no say."""
    if list(map(len, sizes)) != list(map(len, others)):
        return sizes
    return [
        [size if size == other else -1 for size, other in zip(*pair, strict=True)]
        for pair in zip(sizes, others, strict=True)
    ]
