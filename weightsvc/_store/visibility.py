"""What a caller who may read only some models is told of a version."""

import dataclasses

from weightsvc._registry.access import EVERY_MODEL, matches
from weightsvc._registry.backend import Version
from weightsvc._registry.refs import model_in


def as_shown(version: Version, visible: str) -> Version:
    """Return a version without what it tells of the models that do not match the pattern `visible`.

    Those are left out of its parents. Its `new_size` becomes its whole size, since what a version adds to
    the storage depends on the chunks that all other models have.
    """
    if visible == EVERY_MODEL:
        return version
    parents = []
    for parent in version.parents:
        model = model_in(parent)
        if model is None or matches(model, visible):
            parents.append(parent)
    return dataclasses.replace(version, parents=parents, new_size=version.size)
