"""The ops' rules by brute force, in float64."""

import copy
import functools
import itertools
import pickle

import numpy as np
import tensorflow as tf


def cached(function):
    """Remember results by the values of the arguments, since every back end is tested on the same ones."""
    results = {}

    @functools.wraps(function)
    def look_up(*arguments, **options):
        key = pickle.dumps((arguments, options))
        if key not in results:
            results[key] = function(*arguments, **options)
        return copy.deepcopy(results[key])

    return look_up


@cached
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
            order = _nearest(far, k - 1, max_radius)
            indices[row, 1 : len(order) + 1], distsq[row, 1 : len(order) + 1] = others[order], far[order]
    return indices, distsq


@cached
def query_knn(coords, k, row_splits, queries, query_splits, max_radius=None, direction=None):
    indices, distsq = np.full((len(queries), k), -1, np.int32), np.zeros((len(queries), k))
    direction = np.full(len(coords), 3) if direction is None else direction
    for event, (begin, end) in enumerate(itertools.pairwise(row_splits)):
        others = begin + np.flatnonzero(~np.isin(direction[begin:end], (1, 2)))
        for row in range(query_splits[event], query_splits[event + 1]):
            far = np.square(coords[others].astype(np.float64) - queries[row]).sum(axis=1)
            order = _nearest(far, k, max_radius)
            indices[row, : len(order)], distsq[row, : len(order)] = others[order], far[order]
    return indices, distsq


def gather_knn(features, indices, fill=0):
    return np.vstack([features, np.full(features.shape[1:], fill, features.dtype)])[np.maximum(indices, -1)]


@cached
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


@cached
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


def push_knn(weights, features, indices):
    out = np.zeros(np.shape(features))
    rows, columns = np.nonzero(indices >= 0)
    np.add.at(out, indices[rows, columns], weights[rows, columns, None].astype(np.float64) * features[rows])
    return out


@cached
def condense(coords, beta, row_splits, radius, min_beta, scale=None):
    coords, centres = np.asarray(coords, np.float64), np.full(len(coords), -1, np.int32)
    for begin, end in itertools.pairwise(row_splits):
        for hit in begin + np.argsort(-beta[begin:end], kind="stable"):
            if centres[hit] < 0 and beta[hit] > min_beta:
                reach = radius * (1 if scale is None else np.float64(scale[hit]))
                is_near = np.square(coords[begin:end] - coords[hit]).sum(axis=1) <= reach**2
                centres[begin:end][is_near & (centres[begin:end] < 0)] = hit
    return centres


@cached
def local_group(score, indices, row_splits, threshold):
    members, groups = np.full(indices.shape, -1, np.int32), np.full(len(score), -1, np.int32)
    members[:, 0], seeds, splits = range(len(score)), [], [0]
    for begin, end in itertools.pairwise(row_splits):
        for hit in begin + np.argsort(-score[begin:end], kind="stable"):
            if groups[hit] < 0:
                row = indices[hit] if score[hit] >= threshold else [hit]
                taken = [other for other in dict.fromkeys(row) if other >= 0 and groups[other] < 0]
                members[hit, : len(taken)], groups[taken] = taken, len(seeds)
                seeds.append(hit)
        splits.append(len(seeds))
    return members, np.int32(seeds), groups, np.int32(splits)


def condensation_loss(coords, beta, objects, row_splits, q_min=0.1, noise_weight=1.0):
    """Return the losses from a matrix of hits by objects. It uses TensorFlow, so that it has gradients."""
    coords, beta, losses = tf.cast(coords, tf.float64), tf.cast(beta, tf.float64), []
    for begin, end in itertools.pairwise(row_splits):
        x, b, t = coords[begin:end], beta[begin:end], np.asarray(objects[begin:end])
        belongs = t[:, None] == np.unique(t[t >= 0])
        centres = np.where(belongs, b.numpy()[:, None], -1).argmax(axis=0) if len(t) else np.zeros(0, int)
        q = tf.atanh(b) ** 2 + q_min
        distsq = tf.reduce_sum((x[:, None] - tf.gather(x, centres)) ** 2, 2)
        distance = tf.where(distsq > 0, tf.sqrt(tf.where(distsq > 0, distsq, 1)), 0)
        pairs = q[:, None] * tf.gather(q, centres) * tf.where(belongs, distsq, tf.nn.relu(1 - distance))
        of_centres = tf.reduce_sum(1 - tf.gather(b, centres)) / max(len(centres), 1)
        of_noise = tf.reduce_sum(b * (t < 0)) / max(np.sum(t < 0), 1)
        losses.append([tf.reduce_sum(pairs) / max(len(t), 1), of_centres + noise_weight * of_noise])
    return tf.unstack(tf.reshape(tf.cast(tf.stack(losses), tf.float64), [-1, 2]), axis=1)


def messages(features, indices, distsq):
    """Return the messages of one step of GravNet."""
    return accumulate_knn(np.exp(-10 * distsq), features, indices) - np.tile(features, 2)


def _nearest(distsq, count, max_radius):
    """Return the positions of the smallest distances within the radius. The lower position wins a tie."""
    candidates = np.arange(len(distsq))
    if 0 < count < len(distsq):
        candidates = np.flatnonzero(distsq <= np.partition(distsq, count - 1)[count - 1])
    order = candidates[np.argsort(distsq[candidates], kind="stable")[:count]]
    return order if max_radius is None else order[distsq[order] <= max_radius**2]


def _products(weights, features, indices):
    products = np.asarray(weights, np.float64)[:, :, None] * gather_knn(features, indices)
    return np.where(indices[:, :, None] >= 0, products, np.nan)
