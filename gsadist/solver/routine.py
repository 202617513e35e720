"""Writes a kernel as statements: assignments, branches and loops over variables in slots."""

from contextlib import AbstractContextManager

from gsadist.models.graph import Node
from gsadist.solver.emit import Function
from gsadist.solver.memory import Memory


class Routine:
    """Each statement reads memory as it then is. With several lanes, all take a branch that any
    of them takes, so what it sets must be right for the others too.
    """

    def __init__(self, memory: Memory, function: Function):
        self.memory, self.function, self.call = memory, function, function.call

    def set(self, *pairs: tuple[Node, Node | float]) -> None:
        self.memory.set(self.function, pairs)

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
