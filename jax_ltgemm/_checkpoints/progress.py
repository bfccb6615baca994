"""The progress bar of `load` and `save`."""

import math

from tqdm import tqdm

_STEPS = 20  # Few enough for a log file, however long the work takes.


def bar_of_bytes(title: str, total: int, is_shown: bool) -> tqdm:
    return tqdm(
        desc=title,
        total=total,
        unit="B",
        unit_scale=True,
        miniters=total / _STEPS,
        maxinterval=math.inf,
        disable=not is_shown,
    )
