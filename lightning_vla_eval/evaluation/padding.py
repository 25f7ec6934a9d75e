"""Makes a network's result for one episode the same whichever others share its batch.

Libraries pick their kernels by shape and alignment, so a row's last bits can depend on its batch's size and on its
place there. Contact can grow that into another outcome, and batches depend on the workers, the ranks and any resume.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

Row = TypeVar("Row")

#: A row or two may come out the same by chance.
_TELLING_ROWS = 8


class Padding:
    """Gives each row the result that it has at its own seat in a batch of ``full`` rows.

    That takes a further call wherever rows want one seat. So it is checked against the quick way, which is one
    call, filled up to a power of two. Each size that shows the same bits is used from then on.
    """

    def __init__(self, full: int) -> None:
        self._full = full
        #: For each size that has not differed, on how many rows it has been checked.
        self._checked = {min(2**power, full): 0 for power in range(full.bit_length() + 1)}

    def __call__(
        self, infer: Callable[[list[Row]], np.ndarray], rows: Sequence[Row], seats: Sequence[int]
    ) -> np.ndarray:
        """``seats`` must follow from each row alone. They are taken modulo ``full``."""
        size = min((size for size in self._checked if size >= len(rows)), default=0)
        # Moved, as a row tells most where it stands an odd number of places from its seat: that changes alignment.
        places = [(seats[0] + 1 + index) % size for index in range(len(rows))] if size else []
        placed = {place: index for index, place in enumerate(places)}
        quick = infer(_filled(rows, placed, size))[places] if size else None
        if quick is not None and self._checked[size] >= _TELLING_ROWS:
            return quick
        results: dict[int, np.ndarray] = {}
        while waiting := [index for index in range(len(rows)) if index not in results]:
            seated = {seats[index] % self._full: index for index in waiting}
            whole = infer(_filled(rows, seated, self._full))
            results |= {index: whole[seat] for seat, index in seated.items()}
            if quick is None:
                continue
            if not np.array_equal(whole[list(seated)], quick[list(seated.values())], equal_nan=True):
                quick = None
                del self._checked[size]
                continue
            self._checked[size] += sum((seat - places[index]) % 2 for seat, index in seated.items())
            if self._checked[size] >= _TELLING_ROWS:
                return quick
        return np.stack([results[index] for index in range(len(rows))])


def _filled(rows: Sequence[Row], placed: dict[int, int], size: int) -> list[Row]:
    """A batch with the row of each index at its place, and the first row everywhere else."""
    return [rows[placed.get(place, 0)] for place in range(size)]
