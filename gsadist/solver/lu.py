"""Sparse LU factorisation without pivoting, as a fixed list of operations on numbered cells.

A bad pivot shows up as a rejected step, and a smaller step makes the diagonal dominate.
"""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from gsadist.errors import InputError

INVERT, SCALE, SUBTRACT = range(3)
MAX_OPERATIONS = 20_000_000

#: (kind, cell, a, b): cell = 1 / cell, cell *= a, or cell -= a * b.
Operation = tuple[int, int, int, int]


class Plan(NamedTuple):
    """Cells 0 to n - 1 hold the right-hand side, then the solution; `cells` numbers the matrix."""

    cells: dict[tuple[int, int], int]
    factorise: list[Operation]
    solve: list[Operation]


def plan(n: int, pattern: Iterable[tuple[int, int]]) -> Plan:
    """Eliminate in Markowitz order, which keeps fill-in low."""
    cells: dict[tuple[int, int], int] = {}
    right: list[set[int]] = [set() for _ in range(n)]
    below: list[set[int]] = [set() for _ in range(n)]

    def cell(i: int, j: int) -> int:
        if (i, j) not in cells:
            cells[i, j] = n + len(cells)
            if i != j:
                right[i].add(j)
                below[j].add(i)
        return cells[i, j]

    for i, j in [*((i, i) for i in range(n)), *pattern]:
        cell(i, j)
    factorise: list[Operation] = []
    forward: list[Operation] = []
    backward: list[list[Operation]] = []
    queue = sorted((len(right[i]) * len(below[i]), i) for i in range(n))
    remaining = set(range(n))
    while queue:
        cost, p = heapq.heappop(queue)
        if p not in remaining or cost != len(right[p]) * len(below[p]):
            continue
        remaining.remove(p)
        rows, columns, pivot = sorted(below[p]), sorted(right[p]), cells[p, p]
        if len(factorise) + cost > MAX_OPERATIONS:
            raise InputError(
                "The model's states are too densely coupled for the solver: a step would take "
                f"over {MAX_OPERATIONS:,} operations. Wrap it in a Python function instead."
            )
        factorise.append((INVERT, pivot, pivot, pivot))
        for i in rows:
            factorise.append((SCALE, cells[i, p], pivot, pivot))
            factorise += [(SUBTRACT, cell(i, j), cells[i, p], cells[p, j]) for j in columns]
            forward.append((SUBTRACT, i, cells[i, p], p))
            right[i].discard(p)
        for j in columns:
            below[j].discard(p)
        for i in {*rows, *columns}:
            heapq.heappush(queue, (len(right[i]) * len(below[i]), i))
        backward.append([(SUBTRACT, p, cells[p, j], j) for j in columns] + [(SCALE, p, pivot, p)])
    return Plan(cells, factorise, forward + [op for row in reversed(backward) for op in row])
