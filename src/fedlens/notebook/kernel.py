"""The environment that a notebook's kernel starts in."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ipykernel.kernelspec import write_kernel_spec


@contextmanager
def own_kernel(**variables: str) -> Iterator[None]:
    """Make `python3` this Python, whatever other kernel the user has under that name."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        write_kernel_spec(Path(folder, "kernels", "python3"))
        places = filter(None, [folder, before.get("JUPYTER_PATH")])
        os.environ.update(variables, JUPYTER_PATH=os.pathsep.join(places))
        try:
            yield
        finally:
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)
