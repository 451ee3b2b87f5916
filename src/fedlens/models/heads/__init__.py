"""What turns features into logits: one file for each head."""

from fedlens.models.heads.base import Head
from fedlens.models.heads.linear import LinearHead
from fedlens.params import Params

HEADS: dict[str, type[Head]] = {head.name: head for head in (LinearHead,)}


def head_for(params: Params) -> type[Head]:
    return LinearHead
