"""Owen's (2013) estimator, which is the most accurate for small main effects: n(2k + 2) runs."""

import numpy as np

from gsadist.methods.base import Arrays, Method, Terms, Tile, moments, variance


class Owen(Method):
    design = "owen"
    runs = {"a": (), "b": (), "ac": ("parameter",), "ba": ("parameter",)}
    draws = ("a", "b")

    def rows(self, tile: Tile, attempt: int = 0) -> Arrays:
        a, b, c = self.matrices(tile, 3)
        values = self.factors.values
        return {"a": values(a), "b": values(b), "ac": self.swap(a, c), "ba": self.swap(b, a)}

    def terms(self, y: Arrays, tile: Tile) -> Terms:
        change = y["a"][:, None] - y["ac"]
        yield from moments(y["a"], y["b"])
        yield "main", change, y["ba"] - y["b"][:, None]
        yield "change²", change, change

    def estimate(self, mean: Arrays, count: np.ndarray) -> Arrays:
        v = variance(mean)
        return {"main": mean["main"] / v, "total": mean["change²"] / (2 * v)}
