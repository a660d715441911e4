"""Swapping an object's class for a subclass of the same name, of which the stock class hears nothing."""

from __future__ import annotations

import abc
from typing import Any, Generic

STOCK = "_devicesafe_stock"
set_type = vars(object)["__class__"].__set__


def stock_class(instance: object) -> Any:
    return getattr(type(instance), STOCK, type(instance))


class _Unregistered:
    """As a first base, it keeps the stock class's `__init_subclass__` from hearing of it."""

    def __init_subclass__(cls) -> None:
        pass


def make(stock: type, members: dict[str, object]) -> type:
    named = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    # Not the metaclass's own constructor, which may keep a registry too.
    metaclass: Any = type(stock)
    construct = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    # An instance of a Generic class cannot take a class with another first base.
    is_listening = any("__init_subclass__" in vars(cls) for cls in stock.__mro__ if cls not in (object, Generic))
    bases = (_Unregistered, stock) if is_listening else (stock,)
    return construct(metaclass, stock.__name__, bases, {STOCK: stock, **named, **members})
