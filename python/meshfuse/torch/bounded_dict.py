"""A cache that all ranks can keep alike."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedDict(dict[Key, Value]):
    """Past `capacity`, setting an item drops the one that was added first.

    Use does not count. Ranks make an entry together, but one may look it up alone, and if it then kept other
    entries than the rest, they would wait for it to make one of those again.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def __setitem__(self, key: Key, value: Value) -> None:
        super().__setitem__(key, value)
        for oldest in list(self)[: -self._capacity]:
            self.pop(oldest, None)
