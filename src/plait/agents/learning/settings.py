"""What a user chooses about learning."""

from dataclasses import dataclass

from plait.errors import InvalidArgument
from plait.models import Model


@dataclass(frozen=True, slots=True)
class Learning:
    """As `memory=`, does all that `True` does, and after each reply stores the lasting facts in the user's message.

    `model` proposes the facts, and defaults to the agent's own. They are private to the agent unless `shared`.
    """

    model: Model | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model | None):
            raise InvalidArgument(f"Learning's model must be a plait.models.Model, not {self.model!r:.60}.")
        if not isinstance(self.shared, bool):
            raise InvalidArgument(f"Learning's shared must be True or False, not {self.shared!r:.60}.")
