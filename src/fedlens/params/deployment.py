"""The `deployment` section: how long a coordinator waits for real sites."""

from pydantic import Field

from fedlens.params.base import Section


class Deployment(Section):
    timeout: float = Field(3600.0, gt=0, le=1e7)
    """Seconds in which a real site must answer one message, such as a round's training."""
    rejoin: float = Field(300.0, ge=0)
    """Seconds to wait for a real site that is offline."""
    min_sites: int | None = Field(None, ge=1)
    """Go on while this many real sites answer. If left out: all, or a secure sum's threshold."""
