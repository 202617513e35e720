"""Which slot of the work array holds which node.

Each node is computed by the kernel of its own tier and kept in a slot for the faster ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from gsadist.models.graph import Node, Tier, walk
from gsadist.solver import slots
from gsadist.solver.emit import Function, Place
from gsadist.solver.system import System

Targets = list[tuple[Place, Node]]


class Memory:
    """`tolerances` and `states` are the first slots of each."""

    def __init__(self, system: System):
        self.graph, self.size = system.graph, slots.FIRST_FREE
        self.places: dict[Node, Place] = {system.time: slots.T}
        #: What the kernels that begin a run and a segment must compute for the others.
        self.kept: dict[Tier, Targets] = {Tier.SAMPLE: [], Tier.SEGMENT: []}
        #: The slots that no kernel writes, and what a work array starts with in them.
        self.fixed: dict[int, float] = {}
        self.place(system.inputs)
        self.tolerances = self.place([system.tolerance(state) for state in system.states])
        self.states = self.place(system.states + system.held)
        self.place([system.probe, *(jump.seen for jump in system.jumps)])

    def slot(self, node: Node) -> int:
        place = self.places[node]
        assert isinstance(place, int)
        return place

    def allocate(self, count: int) -> int:
        self.size += count
        return self.size - count

    def place(self, nodes: Sequence[Node]) -> int:
        first = self.allocate(len(nodes))
        self.places |= {node: first + i for i, node in enumerate(nodes)}
        return first

    def fresh(self, count: int, tier: Tier = Tier.STATE) -> list[Node]:
        """Leaves in new, adjacent slots."""
        first = self.allocate(count)
        return [self.at(first + i, tier) for i in range(count)]

    def at(self, place: Place, tier: Tier = Tier.STATE) -> Node:
        leaf = self.graph.leaf(("at", place, tier), tier)
        self.places[leaf] = place
        return leaf

    def fix(self, leaf: Node, value: float) -> None:
        self.fixed[self.slot(leaf)] = value

    def constants(self, values: Sequence[float]) -> list[Node]:
        leaves = self.fresh(len(values))
        self.fixed |= zip(map(self.slot, leaves), values, strict=True)
        return leaves

    def pick(self, function: Function, column: list[Node], index: str) -> Node:
        """One of some leaves in adjacent slots, chosen as the kernel runs."""
        return self.at((function.pointer(("%work", index)), self.slot(column[0])))

    @contextmanager
    def rows(self, function: Function, *columns: list[Node]) -> Iterator[list[Node]]:
        """Loop down the first column; yields the row. Each column lies in adjacent slots."""
        with function.loop(len(columns[0])) as i:
            yield [self.pick(function, column, i) for column in columns]

    def set(self, function: Function, pairs: Iterable[tuple[Node, Node | float]]) -> None:
        """Give leaves new values, all computed from the old ones."""
        targets = [(self.places[leaf], self.graph.node(value)) for leaf, value in pairs]
        function.assign(targets, self.places, together=True)

    def keep(self, roots: Iterable[Node], tier: Tier) -> Targets:
        """Give a slot to each node below `tier` that `roots` read.

        Returns those that change with every step, which are the caller's to compute.
        """
        changing: Targets = []
        for node in walk(roots, lambda node: node.tier < tier or node in self.places):
            if node.tier < tier and node.op != "number" and node not in self.places:
                self.kept.get(node.tier, changing).append((self.place([node]), node))
        return changing

    def assign(
        self,
        function: Function,
        targets: Iterable[tuple[Place, Node]],
        tier: Tier,
        *,
        together: bool = False,
    ) -> None:
        """Emit `targets`, leaving what is slower than `tier` to the kernels that run earlier."""
        targets = list(targets)
        roots, lowest = [root for _, root in targets], min(tier, Tier.TIME)
        # Whatever changes as often as this kernel runs, or more, is stale in its slot.
        hidden = {
            node: self.places.pop(node)
            for node in walk(roots, lambda node: node.tier < lowest)
            if node.args and node.tier >= lowest and node in self.places
        }
        self.keep(roots, lowest)
        function.assign(targets, self.places, together=together)
        self.places |= hidden
