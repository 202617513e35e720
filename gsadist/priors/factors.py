"""Independent factors that generate the parameters: what a design varies, one at a time.

Each *column* is an independent random number. A factor owns one column, or several if it is a
group. Parameter i has column i; latent factors have the columns after those.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from gsadist.errors import InputError, listing, suggest
from gsadist.priors.joint import Joint, mix

Treatment = Literal["latent", "grouped", "kucherenko", "independent"]
Part = Literal["whole", "unique", "shared", "block", "group"]


class Factor(NamedTuple):
    label: str
    #: A `whole` parameter, the `unique` part of one, a block's `shared` latent part, a whole
    #: correlated `block`, or a named `group`.
    part: Part
    columns: tuple[int, ...]
    #: The parameters that it moves.
    members: tuple[int, ...]


class Factors:
    """With no `treatment`, each block is latent if it can be, and grouped if not."""

    def __init__(
        self,
        joint: Joint,
        treatment: Treatment | None = None,
        groups: Mapping[str, Sequence[str]] | None = None,
    ):
        self.joint, self.width = joint, len(joint.names)
        self.blocks = [] if treatment == "independent" else joint.blocks
        self.loadings: dict[str, dict[str, float]] = {}
        #: Per block: its columns, and the weights that turn them into its normal scores.
        self.mixes: list[tuple[list[int], np.ndarray]] = []
        self.list = [Factor(name, "whole", (i,), (i,)) for i, name in enumerate(joint.names)]
        for block in self.blocks:
            self._add_block(block, treatment)
        self._check_groups(groups or {})
        for label, names in (groups or {}).items():
            self._merge(label, "group", [joint.names.index(name) for name in names])
        self.labels = [factor.label for factor in self.list]
        #: (factor, column): whether the factor owns the column.
        self.owns = np.zeros((len(self.list), self.width), bool)
        for row, factor in zip(self.owns, self.list, strict=True):
            row[list(factor.columns)] = True

    def _add_block(self, block: list[int], treatment: Treatment | None) -> None:
        joint, label = self.joint, self.joint.label(block)
        loadings = joint.loadings(block) if treatment in ("latent", None) else None
        if loadings is None:
            if treatment == "latent":
                raise InputError(
                    f"No single latent factor reproduces the correlations among {label}. "
                    'Use correlated = "grouped" or "kucherenko", or leave `correlated` out.'
                )
            self.mixes.append((block, np.linalg.cholesky(joint.within(block))))
            if treatment != "kucherenko":
                self._merge(label, "block", block)
            return
        name = "eta" if len(self.blocks) == 1 and "eta" not in joint.names else f"eta({label})"
        weights = np.column_stack([np.diag(np.sqrt(1 - loadings**2)), loadings])
        self.mixes.append(([*block, self.width], weights))
        self.loadings[name] = {
            joint.names[i]: float(x) for i, x in zip(block, loadings, strict=True)
        }
        self.list = [f._replace(part="unique") if f.columns[0] in block else f for f in self.list]
        self.list.append(Factor(name, "shared", (self.width,), tuple(block)))
        self.width += 1

    def _check_groups(self, groups: Mapping[str, Sequence[str]]) -> None:
        names, owner = self.joint.names, dict[str, str]()
        for label, members in groups.items():
            if not members or label in [*names, *(factor.label for factor in self.list)]:
                raise InputError(f"groups.{label} needs members, and a name that nothing else has.")
            for name in members:
                if name not in names:
                    raise InputError(
                        f"groups.{label}: {name!r} has no prior. {suggest(name, names)}"
                    )
                if name in owner:
                    raise InputError(f"groups.{label}: {name!r} is already in {owner[name]!r}.")
                owner[name] = label
        for block in self.blocks:
            if len({owner.get(names[i]) for i in block}) > 1:
                raise InputError(
                    f"groups: {listing(names[i] for i in block)} are correlated, so a group must "
                    "hold all of them or none."
                )

    def _merge(self, label: str, part: Part, members: Sequence[int]) -> None:
        merged = [factor for factor in self.list if set(factor.members) <= set(members)]
        columns = tuple(sorted(column for factor in merged for column in factor.columns))
        self.list[self.list.index(merged[0])] = Factor(label, part, columns, tuple(sorted(members)))
        self.list = [factor for factor in self.list if factor not in merged]

    def coordinates(self, u: np.ndarray) -> np.ndarray:
        """Uniforms (..., column) to values, or to normal scores in correlated columns.

        This is the costly half, and columns can be recombined after it.
        """
        x = np.empty_like(u)
        scored = [column for columns, _ in self.mixes for column in columns]
        if scored:
            from scipy.special import ndtri

            x[..., scored] = ndtri(u[..., scored])
        for i in sorted(set(range(len(self.joint.names))) - set(scored)):
            x[..., i] = self.joint.priors[i].quantile(u[..., i])
        return x

    def scores(self, coordinates: np.ndarray) -> np.ndarray:
        """(..., column) to (..., parameter), with correlated parameters as normal scores."""
        x = coordinates[..., : len(self.joint.names)]
        x = x.copy() if self.blocks else x
        for block, (columns, weights) in zip(self.blocks, self.mixes, strict=True):
            x[..., block] = mix(coordinates[..., columns], weights)
        return x

    def settle(self, scores: np.ndarray) -> np.ndarray:
        """Turn the correlated parameters' scores into values, in place."""
        for i in (i for block in self.blocks for i in block):
            scores[..., i] = self.joint.value(i, scores[..., i])
        return scores

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        return self.settle(self.scores(coordinates))

    def draw(self, u: np.ndarray) -> np.ndarray:
        """Parameter values from uniforms (..., column)."""
        return self.values(self.coordinates(u))
