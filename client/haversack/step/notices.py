"""Tells the user of each kind of trouble once."""

from haversack.errors import warn
from haversack.sizes import format_size
from haversack_solver.errors import LimitExceeded

_CANNOT_FIT = "cannot fit"


class Notices:
    def __init__(self, raises: bool) -> None:
        self._raises = raises
        self._said: set[str] = set()

    def once(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warn(text)

    def cannot_fit(self, text: str) -> None:
        if self._raises:
            raise LimitExceeded(text)
        self.once(_CANNOT_FIT, text)

    def exceeded(self, peak: int, limit: int) -> None:
        if _CANNOT_FIT not in self._said:
            sizes = f"{format_size(peak)} of {format_size(limit)}"
            self.once("exceeded", f"a step has passed its limit: it held {sizes}")
