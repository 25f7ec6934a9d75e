"""Makes a network's result for one episode the same whichever others share its batch.

Libraries pick their kernels by shape and alignment, so a row's last bits can depend on its batch's size and on its
place there. Contact can grow that into another outcome, and batches depend on the workers, the ranks and any resume.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

Row = TypeVar("Row")
Infer = Callable[[list[Row]], np.ndarray]

#: A row or two may come out the same by chance.
_TELLING_ROWS = 8


class Padding:
    """Gives each row the result that it has at its own seat in a batch of ``full`` rows.

    That takes a further call wherever rows want one seat. So it is checked against the quick way, which is one call,
    filled up to a power of two. Each size that shows the same bits is used from then on. Make a new one for each set
    of weights: a head that starts at zero hides every difference.
    """

    def __init__(self, full: int) -> None:
        self._full = full
        #: For each size that has not differed, on how many rows it has been checked.
        self._checked = {min(2**power, full): 0 for power in range(full.bit_length() + 1)}

    def __call__(self, infer: Infer[Row], rows: Sequence[Row], seats: Sequence[int]) -> np.ndarray:
        """``seats`` must follow from each row alone. They are taken modulo ``full``."""
        sizes = [size for size in self._checked if size >= len(rows)]
        trusted = next((size for size in sizes if self._checked[size] >= _TELLING_ROWS), None)
        # A row tells most an odd number of places from its seat, as that changes its alignment.
        first = seats[0] + 1
        exact = _in_one_call(infer, rows, trusted, first) if trusted else self._seated(infer, rows, seats)
        if sizes and (size := sizes[0]) != trusted:
            if np.array_equal(_in_one_call(infer, rows, size, first), exact, equal_nan=True):
                moved = ((seat - (first + index) % size) % 2 for index, seat in enumerate(seats))
                self._checked[size] += len(rows) if trusted else sum(moved)
            else:
                del self._checked[size]
        return exact

    def _seated(self, infer: Infer[Row], rows: Sequence[Row], seats: Sequence[int]) -> np.ndarray:
        results: dict[int, np.ndarray] = {}
        while waiting := [index for index in range(len(rows)) if index not in results]:
            seated = {seats[index] % self._full: index for index in waiting}
            whole = infer([rows[seated.get(seat, 0)] for seat in range(self._full)])
            results |= {index: whole[seat] for seat, index in seated.items()}
        return np.stack([results[index] for index in range(len(rows))])


def _in_one_call(infer: Infer[Row], rows: Sequence[Row], size: int, first: int) -> np.ndarray:
    """The rows stand one after the other from place ``first``, round the batch's end, and then repeat."""
    batch = [rows[(place - first) % size % len(rows)] for place in range(size)]
    return infer(batch)[(first + np.arange(len(rows))) % size]
