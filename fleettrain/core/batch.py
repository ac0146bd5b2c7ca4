"""What each field of a batch is: an input, a label, the sample weight, or unused."""

from typing import Any


class Fields:
    def __init__(self, labels: Any) -> None:
        self.labels = labels

    def describe(self, batch: Any) -> str:
        """A line for the summary: the roles of the fields of a training batch."""
        return ""

    def state_dict(self) -> dict[str, Any]:
        """The roles that labelled data has shown, as plain values for a save or a checkpoint."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back `state_dict`. It is empty for a save that did not record the roles."""
