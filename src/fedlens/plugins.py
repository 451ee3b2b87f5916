"""A user's own class, named as `module:Class`."""

import hashlib
import importlib
import inspect
import re
import sys
from pathlib import Path
from typing import TypeVar

from fedlens.errors import ParamsError

Base = TypeVar("Base")

_NAME = re.compile(r"\w+(\.\w+)*:\w+")


def is_plugin(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def name_of(value: object) -> object:
    """Return the name of a class, so that params hold text; anything else as it is."""
    if not isinstance(value, type):
        return value
    if "." in value.__qualname__:
        raise ValueError(f"define {value.__name__} at the top level of a module or notebook")
    return f"{value.__module__}:{value.__name__}"


def find_class(name: str, base: type[Base]) -> type[Base]:
    candidate = _find(name)
    if not issubclass(candidate, base):
        raise ParamsError(f"{name} must be a subclass of fedlens.{base.__name__}. Derive it so.")
    return candidate


def code_digest(name: str, is_method: bool = False) -> str:
    """Return a digest of the class's code and, for a method, that of its own statistics."""
    user_class = _find(name)
    statistics = getattr(user_class, "statistics", ()) if is_method else ()
    listed = [one for one in statistics if not one.is_built_in()]
    return "".join(map(_class_digest, [user_class, *listed]))


def _class_digest(user_class: type) -> str:
    """Digest the class's file or, in a notebook, its methods."""
    file = getattr(sys.modules[user_class.__module__], "__file__", None)
    if file and user_class.__module__ != "__main__":
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    bases = [base for base in user_class.__mro__ if base.__module__ == user_class.__module__]
    methods = [item for base in bases for item in vars(base).values() if inspect.isfunction(item)]
    return hashlib.sha256(repr([_code(method.__code__) for method in methods]).encode()).hexdigest()


def _code(code: object) -> object:
    if not inspect.iscode(code):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else code
    return code.co_code, code.co_names, [_code(constant) for constant in code.co_consts]


def _find(name: str) -> type:
    module_name, _, class_name = name.partition(":")
    if module_name not in sys.modules and not {"", str(Path.cwd())} & set(sys.path):
        sys.path.append(str(Path.cwd()))  # Last, so that it hides no installed package.
    try:
        module = sys.modules.get(module_name) or _import(module_name)
    except ImportError as error:
        raise ParamsError(
            f"Cannot import '{module_name}' for {name} ({error}). Put the module in the working "
            "directory, or install it and what it needs."
        ) from error
    attribute = getattr(module, class_name, None)
    if not isinstance(attribute, type):
        remedy = "Check the spelling."
        if module_name == "__main__":
            remedy = "Run the cell that defines it, or move it to a module and name that."
        raise ParamsError(f"There is no class {class_name} in '{module_name}'. {remedy}")
    return attribute


def _import(module_name: str) -> object:
    importlib.invalidate_caches()  # The file may be newer than this kernel.
    return importlib.import_module(module_name)
