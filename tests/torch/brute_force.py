"""torch_cluster's functions by the rules of its CUDA code, one query at a time, in float64."""

import math

import numpy as np


def distsq(points, query):
    return np.square(np.float64(points) - query).sum(axis=1)


def edges(neighbours_of_each):
    pairs = [(query, point) for query, points in enumerate(neighbours_of_each) for point in points]
    return np.array(pairs, np.int64).reshape(-1, 2).T


def knn(x, y, k, batch_x, batch_y, cosine=False):
    def neighbours(query, event):
        points = np.flatnonzero(batch_x == event)
        far = distsq(x[points], query)
        if cosine:
            with np.errstate(invalid="ignore"):
                far = 1 - x[points] @ query / (np.linalg.norm(x[points], axis=1) * np.linalg.norm(query))
        return points[np.argsort(far, kind="stable")[: min(k, np.isfinite(far).sum())]]

    return edges(map(neighbours, y, batch_y))


def knn_graph(x, k, batch, loop=False, cosine=False):
    found = knn(x, x, k if loop else k + 1, batch, batch, cosine)
    return found[::-1] if loop else found[::-1, found[0] != found[1]]


def radius(x, y, r, batch_x, batch_y, cap, ignore_same_index=False):
    def neighbours(number):
        is_within = (batch_x == batch_y[number]) & (distsq(x, y[number]) < r * r)
        return np.flatnonzero(is_within & ~(ignore_same_index & (np.arange(len(x)) == number)))[:cap]

    return edges(map(neighbours, range(len(y))))


def fps(src, batch, ratio, starts=None):
    picks = []
    for number, event in enumerate(np.unique(batch)):
        points = np.flatnonzero(batch == event)
        nearest, pick = np.full(len(points), np.inf), points[0] if starts is None else starts[number]
        for _ in range(math.ceil(len(points) * ratio)):
            picks.append(pick)
            nearest = np.minimum(nearest, distsq(src[points], src[pick]))
            pick = points[nearest.argmax()]
    return np.array(picks, np.int64)
