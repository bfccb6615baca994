"""Grouped products, in which each group of consecutive rows has its own weights.

They have a primitive of their own, because labels cannot express groups.

They use `Problem` and `Operands` with fixed labels: `m` for the rows, `e` for the groups, and `k`
and `n`. The operand `bounds` says where each group starts. There are two forms, and the transpose
of either is one of the two again:

    Ragged rows:  a[m, k] and b[e, k, n] give out[m, n]
    Ragged K:     a[m, k] and b[m, n]    give out[e, k, n]

In both, `k` and `n` may trade places. A row that is in no group is never read, and is zero in a
result.
"""
