"""Finds all objects of a type, such as the script's optimizers, through the garbage collector."""

from __future__ import annotations

import gc
from typing import Any


def instances_of(*kinds: type) -> list[Any]:
    """All that exist. It goes by their types, since `isinstance` would wake lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]
