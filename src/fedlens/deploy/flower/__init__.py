"""Flower's SuperLink and SuperNode clients. They are not public, so its minor version is pinned."""

from flwr.supercore.inflatable.inflatable_utils import pull_objects

# It waits a second for each object that is still on its way, which is most of a small round.
(pull_objects.__kwdefaults__ or {}).update(initial_backoff=0.05, backoff_cap=2)
