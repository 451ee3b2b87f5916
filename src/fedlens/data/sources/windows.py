"""One intensity scale for all of a site's images that have more than 8 bits."""

from collections.abc import Collection, Mapping

from fedlens.data.images.intensity import Window
from fedlens.errors import DataError
from fedlens.params.data import Image

# Of the range of all images. Above it, one value is about as bright in each.
_LEAST_SHARE = 2 / 3


def shared_window(by_site: Mapping[str, Collection[Window]], settings: Image) -> Window | None:
    """Find the window that all images have by themselves, and stop where a site's differ widely.

    Such images may be dark and bright slices of one scanner, or come from two scanners.
    """
    if settings.window is not None:
        return None
    windows = {window for own in by_site.values() for window in own}
    for site, own in by_site.items():
        narrowest = min(own, key=_width, default=None)
        if narrowest and _width(narrowest) < _LEAST_SHARE * _width(_union(own)):
            low, high = _union(windows)
            raise DataError(
                f"The images of site '{site}' have more than 8 bits, and their values span "
                f"different ranges: {narrowest[0]:g} to {narrowest[1]:g} in one, and "
                f"{_union(own)[0]:g} to {_union(own)[1]:g} in all. If each were scaled by itself, "
                "equal values would differ in brightness. If a value means the same in all, set "
                f"data.image.window=[{low:g},{high:g}], or a narrower window for more contrast. "
                "If it does not, set data.image.window=per_image."
            )
    return windows.pop() if len(windows) == 1 else None


def _union(windows: Collection[Window]) -> Window:
    return min(low for low, _ in windows), max(high for _, high in windows)


def _width(window: Window) -> float:
    return window[1] - window[0]
