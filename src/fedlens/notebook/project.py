"""A project folder: the notebooks, params and Makefile that ship with the package."""

import shutil
import sys
from pathlib import Path

from fedlens.errors import ParamsError, StorageError, listed, suggest
from fedlens.storage.locations import template_folder

_IGNORED = "# These identify patients, or are large.\n/data/\n/runs/\n/mlruns/\n/local.mk\n"
_README = """# A fedlens project

`fedlens lab` opens the first notebook, which goes from a folder of images to a verdict.
`fedlens --help` lists the other commands, and `fedlens params` lists the settings.

`notebooks/` and `params/` are yours to change. `data/` and `runs/` can identify patients, and
`mlruns/` holds the models, so git leaves all three out.
"""


def find_notebook(name: str) -> Path:
    """Find a notebook by path, or as `02_train` or `train`. The project's own comes first."""
    if Path(name).is_file():
        return Path(name)
    known = {}
    for folder in (template_folder(), Path()):
        for path in sorted((folder / "notebooks").glob("*.ipynb")):
            known[path.stem] = known[path.stem.lstrip("0123456789_")] = path
    if (stem := name.removesuffix(".ipynb")) not in known:
        raise ParamsError(f"There is no notebook '{name}'. {suggest(stem, known)}")
    return known[stem]


def demo_params() -> Path:
    in_project = Path("params/demo.yaml")
    return in_project if in_project.is_file() else template_folder() / in_project


def init_project(folder: Path) -> None:
    template = template_folder()
    sources = [template / "Makefile", *template.glob("notebooks/*.ipynb")]
    sources += template.glob("params/**/*.yaml")
    copies = {source: folder / source.relative_to(template) for source in sources}
    if taken := [path for path in [*copies.values(), folder / "local.mk"] if path.exists()]:
        raise StorageError(f"This would overwrite {listed(taken, 3)}. Name a new folder.")
    try:
        for source, target in copies.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        python = sys.executable.replace("$", "$$").replace("#", r"\#")
        (folder / "local.mk").write_text(f"# The Python that has fedlens.\nPYTHON := {python}\n")
        for name, text in {".gitignore": _IGNORED, "README.md": _README}.items():
            if not (folder / name).exists():
                (folder / name).write_text(text)
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}. Name another.") from error
