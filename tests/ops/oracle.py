"""The ops' rules by brute force, in float64."""

import itertools

import numpy as np


def select_knn(coords, k, row_splits=None, max_radius=None, direction=None):
    coords = np.asarray(coords, np.float64)
    direction = np.full(len(coords), 3) if direction is None else np.asarray(direction)
    indices, distsq = np.full((len(coords), k), -1, np.int32), np.zeros((len(coords), k))
    indices[:, 0] = range(len(coords))
    for begin, end in itertools.pairwise([0, len(coords)] if row_splits is None else row_splits):
        candidates = begin + np.flatnonzero(~np.isin(direction[begin:end], (1, 2)))
        for row in begin + np.flatnonzero(~np.isin(direction[begin:end], (0, 2))):
            others = candidates[candidates != row]
            far = np.square(coords[others] - coords[row]).sum(axis=1)
            order = np.argsort(far, kind="stable")[: k - 1]
            order = order if max_radius is None else order[far[order] <= max_radius**2]
            indices[row, 1 : len(order) + 1], distsq[row, 1 : len(order) + 1] = others[order], far[order]
    return indices, distsq


def select_knn_gradient(coords, indices, grad_distsq):
    coords = np.asarray(coords, np.float64)
    rows, columns = np.nonzero(indices >= 0)
    pulls = 2 * grad_distsq[rows, columns, None] * (coords[rows] - coords[indices[rows, columns]])
    gradient = np.zeros_like(coords)
    np.add.at(gradient, rows, pulls)
    np.add.at(gradient, indices[rows, columns], -pulls)
    return gradient


def accumulate_knn(weights, features, indices, mean_and_max=True):
    products = _products(weights, features, indices)
    mean = np.nansum(products, axis=1) / max(indices.shape[1], 1)
    highest = np.nan_to_num(np.fmax.reduce(products, axis=1, initial=np.nan))
    return np.hstack([mean, highest]) if mean_and_max else mean


def accumulate_knn_gradients(weights, features, indices, grad_out):
    products, width = _products(weights, features, indices), features.shape[1]
    grad_weights, grad_features = np.zeros(weights.shape), np.zeros(features.shape)
    for row, column in zip(*np.nonzero(indices >= 0), strict=True):
        grad = grad_out[row, :width].astype(np.float64) / indices.shape[1]
        if grad_out.shape[1] > width:
            here = products[row, column]
            beaten = (products[row, :column] > here).any(0) | (products[row, column + 1 :] >= here).any(0)
            grad += grad_out[row, width:] * ~beaten
        grad_weights[row, column] = grad @ features[indices[row, column]]
        grad_features[indices[row, column]] += grad * weights[row, column]
    return grad_weights, grad_features


def messages(features, indices, distsq):
    return accumulate_knn(np.exp(-10 * distsq), features, indices) - np.tile(features, 2)


def _products(weights, features, indices):
    products = np.asarray(weights, np.float64)[:, :, None] * features[np.maximum(indices, 0)]
    return np.where(indices[:, :, None] >= 0, products, np.nan)
