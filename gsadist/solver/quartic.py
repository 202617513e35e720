"""An output over one step, as a polynomial in the step's fraction, and roots within a step."""

from collections.abc import Callable

import numpy as np

from gsadist.models.graph import Node
from gsadist.solver.routine import Routine

#: Samples at these fractions fix the solver's quartic interpolant.
FRACTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
_TO_POWERS = np.linalg.inv(np.vander(FRACTIONS, increasing=True))[1:, 1:].tolist()
#: These narrow a quarter of a step to 1e-6 of it, and a chord then finds a simple root to rounding.
_BISECTIONS = 18


class Quartic:
    def __init__(self, code: Routine, samples: list[Node]):
        self.first, *later = samples
        self.powers = code.variables(
            sum(weight * (y - self.first) for weight, y in zip(weights, later, strict=True))
            for weights in _TO_POWERS
        )

    def value(self, x: Node) -> Node:
        a, b, c, d = self.powers
        return self.first + x * (a + x * (b + x * (c + x * d)))

    def slope(self, x: Node) -> Node:
        a, b, c, d = self.powers
        return a + x * (2 * b + x * (3 * c + x * (4 * d)))


def root(code: Routine, f: Callable[[Node], Node], left: Node, right: Node) -> Node:
    """Where `f` changes sign between two fractions."""
    low, high, side = code.variables([left, right, f(left) > 0])
    middle = (low + high) * 0.5
    with code.function.loop(_BISECTIONS):
        is_past = side.differs(f(middle) > 0)
        code.set((low, is_past.select(low, middle)), (high, is_past.select(middle, high)))
    # Rounding may leave no change of sign, at an end of the bracket.
    share = f(low) / (f(low) - f(high))
    return code.variable(low + (high - low) * ((share >= 0) & (share <= 1)).select(share, 1))
