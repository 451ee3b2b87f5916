"""Large files that many folders hold, and that take their space once, as hard links."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from fedlens.progress import log
from fedlens.storage.files import file_digest


def write_linked(content: bytes, folder: Path, name: str, store: Path) -> str:
    """Return the digest, which fills the `{}` of `name`. `store` links to each such file."""
    digest = hashlib.sha256(content).hexdigest()[:32]
    target, known = (place / name.format(digest) for place in (folder, store))
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(store / ".lock"):
        if not (known.exists() and file_digest(known) == digest and link(known, target)):
            target.write_bytes(content)
            known.unlink(missing_ok=True)
            link(target, known)
        for file in store.glob(name.format("*")):
            if file.stat().st_nlink == 1:  # The last folder that held it is gone.
                file.unlink()
    return digest


def link_again(name: str, folder: Path, store: Path) -> bool:
    """Link to a file that this process has just written or checked, if the store still has it."""
    with FileLock(store / ".lock"):
        return (store / name).exists() and link(store / name, folder / name)


def link(source: Path, target: Path) -> bool:
    """Make `target` a hard link, and return whether it is now the same file."""
    with suppress(FileNotFoundError):
        target.unlink()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.hardlink_to(source)
    except OSError as error:
        _warn_once(error.strerror)
        return False
    return True


@cache
def _warn_once(reason: str) -> None:
    log.warning(
        f"Frozen weights cannot be shared by a hard link here ({reason}), so they are copied. To "
        "save that space, keep runs/ and mlruns/ on one disk that has hard links."
    )
