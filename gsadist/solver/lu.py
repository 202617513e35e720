"""Sparse LU factorisation without pivoting, as a fixed list of operations on numbered cells.

A bad pivot shows up as a rejected step, and a smaller step makes the diagonal dominate.
"""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from gsadist.errors import InputError
from gsadist.models.graph import Node
from gsadist.solver.emit import VECTOR, Function

INVERT, SCALE, SUBTRACT = range(3)
MAX_OPERATIONS = 20_000_000

#: (kind, cell, a, b): cell = 1 / cell, cell *= a, or cell -= a * b.
Operation = tuple[int, int, int, int]


class Plan(NamedTuple):
    """Cells 0 to n - 1 hold the right-hand side, then the solution times the factor in cell n.

    `cells` numbers the matrix. Both triangles get a unit diagonal, which makes that factor free.
    """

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
            cells[i, j] = n + 1 + len(cells)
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
            factorise.append((SCALE, cells[p, j], pivot, pivot))
            below[j].discard(p)
        factorise.append((SCALE, pivot, n, n))
        for i in {*rows, *columns}:
            heapq.heappush(queue, (len(right[i]) * len(below[i]), i))
        backward.append([(SCALE, p, pivot, p), *((SUBTRACT, p, cells[p, j], j) for j in columns)])
    return Plan(cells, factorise, forward + [op for row in reversed(backward) for op in row])


def unroll(operations: list[Operation], cells: dict[int, Node]) -> dict[int, Node]:
    """Apply the operations to expressions."""
    for kind, cell, a, b in operations:
        if kind == SUBTRACT:
            cells[cell] = cells[cell] - cells[a] * cells[b]
        else:
            cells[cell] = 1 / cells[cell] if kind == INVERT else cells[cell] * cells[a]
    return cells


def run_table(function: Function, name: str, operations: list[Operation], first: int) -> None:
    """Emit a loop that does what `unroll` does, on the cells from slot `first` on."""
    table = function.module.table(name, [number for op in operations for number in op])
    base = function.pointer(first)
    with function.loop(len(operations)) as i:
        kind, *cells = (function.lookup(table, i, field, 4) for field in range(4))
        pointers = [function.pointer((base, cell)) for cell in cells]
        x, a, b = (function.value(f"load {VECTOR}, ptr {p}, align 64") for p in pointers)
        n = i[2:]
        function.lines += [
            f"switch i64 {kind}, label %subtract{n} "
            f"[i64 {INVERT}, label %invert{n} i64 {SCALE}, label %scale{n}]",
            f"invert{n}: %p{n} = fdiv {VECTOR} splat (double 1.0), {x}\nbr label %join{n}",
            f"scale{n}: %q{n} = fmul {VECTOR} {x}, {a}\nbr label %join{n}",
            f"subtract{n}: %m{n} = fmul contract {VECTOR} {a}, {b}",
            f"%r{n} = fsub contract {VECTOR} {x}, %m{n}\nbr label %join{n}",
            f"join{n}: %x{n} = phi {VECTOR} [%p{n}, %invert{n}], [%q{n}, %scale{n}], "
            f"[%r{n}, %subtract{n}]",
            f"store {VECTOR} %x{n}, ptr {pointers[0]}, align 64",
        ]
