"""Chooses the cases of a test's grid of parameters that run on the CPU by default."""

import itertools
import random


def choices_of(case, besides):
    """What the case takes from each of its lists of parameters, besides those of the given names.

    A list of several names, such as `("m", "n", "k")`, is one choice, so that each of its rows
    counts. Values need not be hashable, and every case gets the same object, so they go by `id`.
    """
    values = case.callspec.params
    lists = [
        tuple(names.replace(",", " ").split() if isinstance(names, str) else names)
        for names, *_ in (mark.args for mark in case.iter_markers("parametrize"))
    ]
    lists += [(name,) for name in values if not any(name in names for names in lists)]
    return [
        (names, *(id(values[name]) for name in names))
        for names in lists
        if not set(names) <= set(besides)
    ]


def cover(choices, strength, seed):
    """Few cases, among which every combination of `strength` choices occurs.

    `choices` maps each case to its list of choices. A strength of 2 keeps every pair of values, 1
    keeps every value, and 0 keeps a single case. The seed decides between equally good cases.
    """
    combinations = [
        (case, set(itertools.combinations(own, min(strength, len(own)))))
        for case, own in choices.items()
    ]
    random.Random(seed).shuffle(combinations)
    kept, covered = [], set()
    for least_gain in range(max(len(own) for _, own in combinations), 0, -1):
        for case, own in combinations:
            if len(own - covered) >= least_gain:
                kept.append(case)
                covered |= own
    return kept
