"""The prediction loop."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from itertools import count, islice, zip_longest
from typing import Any, NamedTuple

from fleettrain.core import seeding
from fleettrain.core.batch.fields import layout_of
from fleettrain.core.batch.roles import Key, Roles, as_dict
from fleettrain.data.plan import Batch, Plan, Reader
from fleettrain.errors import DataError
from fleettrain.trainer.feed import Feed, Feeder
from fleettrain.trainer.predict import outputs
from fleettrain.trainer.predict.carried import carried
from fleettrain.trainer.predict.collect import Collector
from fleettrain.trainer.predict.join import Part, is_unclear, join
from fleettrain.trainer.run import Run
from fleettrain.utils import tree

# Ranks exchange their outputs in rounds of about this size, since each exchange makes copies.
_ROUND_BYTES, _ROUND_BATCHES = 1 << 19, 64


class Round(NamedTuple):
    """Some batches, each of them rank by rank."""

    parts: list[Part]
    carried: list[dict[str, Any]]  # for each part, the fields that name its rows


class Predictor:
    """One reading of the data. Use it within `run.trained_weights()`, on every rank.

    Args:
        keep: the fields to carry along, beside those that `carried` finds. None carries nothing.
    """

    def __init__(self, run: Run, feeder: Feeder, keep: Sequence[Key] | None = None) -> None:
        self._run, self._reader, self._keep = run, feeder.reader, keep
        self._tap = _Tap(feeder.reader)
        self._feeder = feeder if keep is None else replace(feeder, reader=self._tap)
        self._last: tuple[Roles, Any, int] | None = None  # this rank's latest inputs
        self._evidence: list[Part] | None = None
        # A rank that has had no rows has not seen which fields are labels.
        fields = run.objective.fields
        fields.adopt(next(filter(None, run.state.group.gather(fields.record())), {}))

    def rounds(self, most: int = _ROUND_BATCHES) -> Generator[Round, None, None]:
        """The outputs of all ranks in the reader's order, for up to `most` batches at a time."""
        group, size, rows = self._run.state.group, 1, 0
        with self._feeder.feed(self._run, training=False) as feed:
            own = self._outputs(feed)
            while any(ranks := outputs.gather(group, list(islice(own, size)))):
                found = [x for each in zip_longest(*ranks) for x in each if x and x[1]]
                if found:
                    rows += sum(x[1] for x in found)
                    yield Round([Part(*x[:2]) for x in found], [x[2] for x in found])
                # The same on every rank, as the size of the next round must be.
                weight = sum(getattr(leaf, "nbytes", 0) for leaf in tree.leaves(found))
                size = max(1, min(2 * size, most, size * _ROUND_BYTES // (weight + 1)))
        if not rows:
            raise DataError(
                "the data to predict gave no rows. "
                "Check its path and any filter; a stream must start anew each time"
            )

    def joined(self, parts: list[Part], rows_first: bool = False) -> Any:
        """The result for one round alone, laid out as that of every other."""
        if self._evidence is None:  # as if more batches of the same size were to come
            self._evidence = [parts[0], *(self.trials() if is_unclear(parts[:1] * 2) else ())]
        return join(parts, self._evidence, rows_first=rows_first)

    def trials(self) -> list[Part]:
        """The output for a batch of another size, which shows what in it belongs to the rows."""
        ranks = outputs.gather(self._run.state.group, self._last and self._trial(*self._last))
        return [Part(*part) for part in ranks if part]

    def _outputs(self, feed: Feed) -> Iterator[tuple[Any, int, dict[str, Any]]]:
        run, known = self._run, dict[Any, Roles]()
        seeding.seed_all(seeding.EVALUATION, run.seed, run.state.rank)
        batches = feed.take(1)
        for index in count(1):
            if not batches:
                return
            # Anew for each batch, as the script may draw between two of them.
            seeding.seed_all(seeding.EVALUATION, run.seed, run.state.rank, index)
            (data, rows), output, names = batches[0], None, {}
            if rows:
                if (layout := layout_of(data)) not in known:
                    known[layout] = run.objective.fields.to_predict(data, self._reader.labelled)
                roles = known[layout]
                self._last = roles, roles.select(as_dict(data) if roles.named else data), rows
                if self._keep is not None:
                    keep = [*self._reader.keep, *self._keep]
                    names = carried(self._tap.unread.popleft(), rows, roles, keep)
                run.engine.prefetch(data)
                with run.hooks.around("around_forward"):
                    output = run.objective.infer(*self._last[:2])
            batches = feed.take(1)  # while the device works
            yield outputs.on_host(output), rows, names

    def _trial(self, roles: Roles, inputs: Any, rows: int) -> tuple[Any, int] | None:
        chosen = list(range(rows - 1)) if rows > 2 else [*range(rows), 0]
        try:
            with self._run.hooks.around("around_forward"):
                output = self._run.objective.infer(roles, outputs.take_rows(inputs, rows, chosen))
        except Exception:  # the batch cannot be cut, as with a graph: `join` does without
            return None
        return outputs.on_host(output), len(chosen)


class _Tap(Reader):
    """Keeps each batch as the reader gave it, since the feed narrows the types of ids."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.unread: deque[Any] = deque()

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        with closing(self._reader.batches(plan)) as batches:
            for batch in batches:
                if batch.rows:
                    self.unread.append(batch.data)
                yield batch

    def check_epoch(self) -> None:
        self._reader.check_epoch()


def predict(run: Run, feeder: Feeder) -> Any:
    """The model's output for every row, in the reader's order, on every rank."""
    predictor, whole = Predictor(run, feeder), Collector(feeder.reader.count())
    with run.trained_weights(), closing(predictor.rounds()) as rounds:
        for each in rounds:
            for part in each.parts:
                whole.add(part)
        unclear = len(set(whole.sizes)) == 1 and is_unclear(whole.parts(2))
        trials = predictor.trials() if unclear else []
    return whole.result(trials)


def predict_batches(
    call: Callable[[], AbstractContextManager[Run]], feeder: Feeder
) -> Generator[Any, None, None]:
    """The result for each batch. Each is a `call` of its own, so the script runs as it was."""
    with call() as run:
        predictor = Predictor(run, feeder)
    with closing(predictor.rounds(most=1)) as rounds:
        while True:
            with call(), run.trained_weights():
                if (each := next(rounds, None)) is None:
                    return
                result = predictor.joined(each.parts)
            yield result
