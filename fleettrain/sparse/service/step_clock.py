"""Keeping workers that never wait for each other on the same step numbers."""

from collections import Counter, defaultdict

from fleettrain.sparse.service.membership import Membership


class StepClock:
    """Every worker passes the same numbered boundaries between steps, each at its own pace."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._granted = 0  # the furthest boundary that a worker has passed
        self._dry = 0  # the last boundary at which no worker had data
        self._waiting: Counter[int] = Counter()
        self._requests: defaultdict[int, set[str]] = defaultdict(set)

    def agree(self, boundary: int, has_data: bool, requests: set[str]) -> tuple[bool, list[str]]:
        """Whether any worker has data at this boundary, and what is requested there.

        A request is for the first boundary that no worker has passed, so that all of them see it.
        Only a worker without data waits, until another has some or all have none.
        """
        if requests:
            self._requests[self._granted + 1] |= requests
        if boundary > self._granted:
            self._waiting[boundary] += not has_data
            if self._waiting[boundary] == len(self._membership.members):
                self._dry = boundary
            if has_data or self._dry == boundary:
                self._granted = boundary
                del self._waiting[boundary]
                self._membership.changed.notify_all()
            self._membership.wait(lambda: self._granted >= boundary)
        return self._dry != boundary, sorted(self._requests.get(boundary, ()))
