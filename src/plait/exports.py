"""Names that a package offers, but imports only on first use."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

__all__: list[str] = []


def lazy(package: str, **modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. Each keyword is a name, with the module that defines it."""

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return get
