"""The formulas of the whitened method in docs/method.md, with whole float64 matrices."""

import numpy as np


def inverse_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors / np.sqrt(values)) @ vectors.T


def whitening(x, test, damping, prior=None, added=0):
    """P, the level and the prior's weight, for the rows of `x`. Their sum of squares has `added` added."""
    moment = (x.T @ x + added) / len(x)
    core = test.T @ moment @ test
    nystrom = (
        moment @ test @ np.linalg.solve(core + 1e-6 * np.linalg.norm(core, 2) * np.eye(len(core)), test.T @ moment)
    )
    rest = np.diag(moment - nystrom)
    doubt, typical = (test.shape[1] / len(x)) ** 2, np.sqrt(np.diag(moment)).mean() ** 2
    prior = 5 * max(0, 1 - rest.mean() / (0.3 * typical)) ** 3 if prior is None else prior
    rest = rest + prior * typical
    mean_rest = max(rest.mean(), 0.01 * typical)
    diagonal = rest + damping * mean_rest + doubt * typical
    rescaled = np.eye(len(moment)) + nystrom / np.sqrt(np.outer(diagonal, diagonal))
    level = mean_rest + typical * doubt / (1 + doubt)
    return np.diag(np.sqrt(diagonal.mean() / diagonal)) @ inverse_root(rescaled), level, prior


def stored_whitening(stored, factor):
    scale, directions = (stored[f"{factor}.{part}"].astype("float64") for part in ("scale", "directions"))
    return scale * (np.eye(len(scale)) - directions @ directions.T)


class Stepper:
    """The steps of one factor, as [n, r] and at rate 1."""

    def __init__(self, whitening, beta1=0.5, beta2=0.9):
        self.whitening, self.beta1, self.beta2 = whitening, beta1, beta2
        self.momentum = self.history = self.count = 0

    def step(self, gradient):
        self.count += 1
        self.momentum = self.beta1 * self.momentum + (1 - self.beta1) * gradient
        whitened = self.whitening.T @ (self.beta1 * self.momentum + (1 - self.beta1) * gradient)
        self.history = self.beta2 * self.history + (1 - self.beta2) * np.mean(whitened**2)
        if not whitened.any():
            return whitened
        left, values, right = np.linalg.svd(whitened, full_matrices=False)
        polar = left * values / np.sqrt(values**2 + 0.01 * np.mean(values**2)) @ right
        size = np.sqrt(np.mean(whitened**2)) / (np.sqrt(self.history / (1 - self.beta2**self.count)) + 1e-8)
        return self.whitening @ polar * size / np.sqrt(np.mean(polar**2))
