"""What a channel needs of a Flower grid, and what a grid of real sites adds to that."""

import uuid
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NoReturn

from flwr.app import Message
from flwr.serverapp import Grid

TICKET = "ticket"
"""In a message that was announced: what its reply is found again by."""


class SiteGrid(Grid):
    """A grid with two of Flower's calls: `get_node_ids` and `send_and_receive`."""

    names: Mapping[int, str] = MappingProxyType({})
    """Those of the sites, where they are known before any has answered."""
    bundles = False
    """Whether an exchange costs so much that messages should travel together."""

    @property
    def left_out(self) -> Collection[int]:
        """The sites that a person has given up on. They are asked nothing more."""
        return ()

    @cached_property
    def salt(self) -> str:
        """What sets the masks of this run's secure sums apart from all others."""
        return uuid.uuid4().hex

    def expect(self, messages: Iterable[Message]) -> None:
        """Have these travel with the next messages, and keep the replies until they are wanted."""
        raise NotImplementedError("This grid does not bundle.")

    def _unsupported(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError("This grid offers send_and_receive only.")

    set_run = create_message = push_messages = pull_messages = _unsupported
    run = property(_unsupported)
