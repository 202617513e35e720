"""Writes a kernel as statements: assignments, branches and loops over variables in slots."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from gsadist.models.graph import Node
from gsadist.solver.emit import Function
from gsadist.solver.memory import Memory


class Routine:
    """A node is worked out anew by each statement that uses it, from memory as it then is.

    With several lanes, all take a branch that any of them takes.
    """

    def __init__(self, memory: Memory, function: Function):
        self.memory, self.function, self.call = memory, function, function.call

    def set(self, *pairs: tuple[Node, Node | float]) -> None:
        self.memory.set(self.function, pairs)

    def variables(self, values: Iterable[Node | float]) -> list[Node]:
        """New ones, in adjacent slots."""
        values = list(values)
        leaves = self.memory.fresh(len(values))
        self.set(*zip(leaves, values, strict=True))
        return leaves

    def variable(self, value: Node | float) -> Node:
        return self.variables([value])[0]

    def when(self, test: Node) -> AbstractContextManager[None]:
        return self.function.branch(test, self.memory.places)

    def as_long_as(self, test: Node) -> AbstractContextManager[None]:
        return self.function.branch(test, self.memory.places, repeat=True)

    def integer(self, node: Node) -> str:
        return self.function.integer(node, self.memory.places)

    def address(self, array: str, index: Node | int) -> str:
        return self.function.element(
            array, index if isinstance(index, int) else self.integer(index)
        )

    def entry(self, array: str, index: Node | int) -> Node:
        """A variable: the double at the index's present value."""
        return self.memory.at((self.address(array, index), 0))
