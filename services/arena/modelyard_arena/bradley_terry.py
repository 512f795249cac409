"""The Bradley-Terry maximum-likelihood fit, by Newton's method, and its sandwich covariance. Pure.

Only differences within a connected group of models can be estimated, so every error here is that of a difference.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse, special
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from modelyard.statistics.clusters import FEW_CLUSTERS
from modelyard_arena.tally import Integers, Tally

Floats = NDArray[np.float64]
ELO = 400 / math.log(10)
# Dense algebra is faster up to this many models. With more, most pairs never met, so the matrix is sparse.
_DENSE = 2000
_BLOCK = 512
_STEPS = 100
_CONVERGED = 1e-4 / ELO
# A few results give a poor variance, and ties alone give zero. So each model's observed variance is increased by
# the variance that the fit expects for this many battles.
_EXPECTED_BATTLES = 1.5


class Outcomes(NamedTuple):
    """A tally's battles one by one, for what counts cannot hold."""

    pairs: Integers
    """Each battle's row in the tally."""
    shares: Floats
    """Of the win, for the pair's first model."""
    clusters: Integers
    """Battles with the same number are not independent. The numbers count from 0."""


class Fit:
    """`ratings` are on the Elo scale, around an arbitrary zero in each of the `groups`."""

    def __init__(self, tally: Tally, outcomes: Outcomes | None = None) -> None:
        self.tally = tally
        self._size = len(tally.names)
        self._first, self._second = np.ascontiguousarray(tally.pairs.T)
        self.battles: Integers = tally.totals.sum(axis=1)
        self.groups = self._components(self._first, self._second, "weak")
        # Fixing one model in each group makes the equations solvable, and changes no difference.
        self._held = np.zeros(self._size)
        self._held[np.unique(self.groups, return_index=True)[1]] = 1

        wins, losses, ties = tally.counts.T.astype(np.float64)
        played = wins + losses + ties
        scores = wins + ties / 2 if outcomes is None else self._by_pair(outcomes, outcomes.shares)
        virtual = self._virtual_ties(scores > 0, scores < played)
        played = played + virtual
        strengths = self._maximise(scores + virtual / 2, played)
        chance = special.expit(strengths[self._first] - strengths[self._second])
        expected = played * chance * (1 - chance)
        if outcomes is None:
            observed = wins * (1 - chance) ** 2 + losses * chance**2 + ties * (0.5 - chance) ** 2
        else:
            observed = self._by_pair(outcomes, (outcomes.shares - chance[outcomes.pairs]) ** 2)
        share = _EXPECTED_BATTLES / np.maximum(self.battles, 1)
        added = virtual * (0.5 - chance) ** 2 + expected * (share[self._first] + share[self._second])
        spread = observed + added

        self.ratings: Floats = strengths * ELO
        self.standard_errors: Floats = (
            ELO * np.sqrt(self._by_model(spread)) / np.maximum(self._by_model(expected), 1e-12)
        )
        """Each rating's standard error if all the others were known."""
        self._solve, self._spread = self._solver(expected), self._laplacian(spread, 0)
        self._clustered, self._has_few_clusters = None, False
        if outcomes is not None and (clusters := int(outcomes.clusters.max()) + 1) < len(outcomes.clusters):
            self._clustered = self._laplacian(added, 0) + self._cluster_spread(outcomes, chance, clusters)
            self._has_few_clusters = clusters < FEW_CLUSTERS

    def errors(self, models: Integers, reference: Integers) -> Floats:
        """The standard error of each model's rating minus the mean of `reference`. All must be in one group."""
        found = [np.zeros(0)]
        for start in range(0, len(models), _BLOCK):
            contrasts = self._units(models[start : start + _BLOCK])
            contrasts[reference] -= 1 / len(reference)
            influence = self._solve(contrasts)
            variances = np.einsum("ij,ij->j", influence, self._spread @ influence)
            if self._clustered is not None:
                clustered = np.einsum("ij,ij->j", influence, self._clustered @ influence)
                variances = np.maximum(variances, clustered) if self._has_few_clusters else clustered
            found.append(variances)
        return ELO * np.sqrt(np.maximum(np.concatenate(found), 0))

    def pair_errors(self, models: Integers) -> Floats:
        """The standard error of the rating difference of each pair, without clusters; infinite across groups."""
        influence = self._solve(self._units(models))
        covariance = influence.T @ (self._spread @ influence)
        own, groups = np.diag(covariance), self.groups[models]
        errors = ELO * np.sqrt(np.maximum(own[:, None] + own - 2 * covariance, 0))
        return np.where(groups[:, None] == groups, errors, np.inf)

    def _cluster_spread(self, outcomes: Outcomes, chance: Floats, clusters: int) -> Any:
        residuals = outcomes.shares - chance[outcomes.pairs]
        places = np.tile(outcomes.clusters, 2), self.tally.pairs[outcomes.pairs].T.ravel()
        sums = sparse.csr_array((np.concatenate([residuals, -residuals]), places), (clusters, self._size))
        spread = sums.T @ sums * (clusters / max(clusters - 1, 1))
        return spread if self._size > _DENSE else spread.toarray()

    def _by_pair(self, outcomes: Outcomes, values: Floats) -> Floats:
        return np.asarray(np.bincount(outcomes.pairs, values, len(self._first)), np.float64)

    def _virtual_ties(self, first_scored: NDArray[np.bool_], second_scored: NDArray[np.bool_]) -> Floats:
        """Models that never won against the rest, or never lost, have no finite rating. Give them one virtual tie."""
        sources = np.concatenate([self._first[first_scored], self._second[second_scored]])
        targets = np.concatenate([self._second[first_scored], self._first[second_scored]])
        components = self._components(sources, targets, "strong")
        first, second = components[self._first], components[self._second]
        one_sided = first != second
        links = np.bincount(np.concatenate([first[one_sided], second[one_sided]]), minlength=self._size)
        ties: Floats = one_sided / np.maximum(np.minimum(links[first], links[second]), 1)
        return ties

    def _maximise(self, scores: Floats, played: Floats) -> Floats:
        def likelihood(strengths: Floats) -> float:
            lead = strengths[self._first] - strengths[self._second]
            return float(np.sum(scores * lead - played * np.logaddexp(0, lead)))

        strengths = np.zeros(self._size)
        for _ in range(_STEPS):
            chance = special.expit(strengths[self._first] - strengths[self._second])
            residual = scores - played * chance
            gradient = np.bincount(self._first, residual, self._size) - np.bincount(self._second, residual, self._size)
            step = self._solver(played * chance * (1 - chance))(np.asarray(gradient, np.float64))
            # Far from the maximum a whole step can overshoot.
            while np.ptp(step) > 1 and likelihood(strengths + step) < likelihood(strengths):
                step /= 2
            strengths += step
            # The error that is left is about the square of the step.
            if np.ptp(step) ** 2 < _CONVERGED:
                break
        return strengths

    def _solver(self, weights: Floats) -> Callable[[Floats], Floats]:
        matrix = self._laplacian(np.maximum(weights, 1e-9), self._held)
        if self._size > _DENSE:
            solve: Callable[[Floats], Floats] = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve
            return solve
        factor = linalg.cho_factor(matrix, check_finite=False)
        return lambda sides: linalg.cho_solve(factor, sides, check_finite=False)

    def _laplacian(self, weights: Floats, extra: Floats | float) -> Any:
        diagonal = self._by_model(weights) + extra
        if self._size > _DENSE:
            half = sparse.csc_array((-weights, (self._first, self._second)), (self._size, self._size))
            return (half + half.T + sparse.diags_array(diagonal)).tocsc()
        matrix = np.diag(diagonal)
        matrix[self._first, self._second] = matrix[self._second, self._first] = -weights
        return matrix

    def _by_model(self, values: Floats) -> Floats:
        sums: Any = np.bincount(self._first, values, self._size) + np.bincount(self._second, values, self._size)
        return np.asarray(sums, np.float64)

    def _units(self, models: Integers) -> Floats:
        units = np.zeros((self._size, len(models)))
        units[models, np.arange(len(models))] = 1
        return units

    def _components(self, sources: Integers, targets: Integers, connection: str) -> Integers:
        graph = sparse.csr_array((np.ones(len(sources)), (sources, targets)), (self._size, self._size))
        labels: Integers = connected_components(graph, connection=connection)[1]
        return labels
