"""condensation_loss. Only the repulsion takes every pair of a hit and an object; the rest is stock ops."""

from typing import Any

import torch
from torch import Tensor

from weightsvc.torch import _arguments, _checks, _operators
from weightsvc.torch._backend import Choice, asks_for_twins
from weightsvc.torch._registration import operator


def condensation_loss(
    coords: Tensor,
    beta: Tensor,
    objects: Tensor,
    row_splits: Any = None,
    *,
    q_min: float | Tensor = 0.1,
    noise_weight: float | Tensor = 1.0,
    backend: Choice = None,
) -> tuple[Tensor, Tensor]:
    """Return the two losses of object condensation (Kieseler 2020), with no array of hits by objects.

    docs/kernels.md defines the losses.

    Args:
        coords: Finite floats, [V, D].
        beta: Floats from 0 to 1, [V] or [V, 1].
        objects: Integers, [V] or [V, 1]: each hit's object, by any number within its event. Negative is
            noise.
        row_splits: Where each event starts, and then V. By default all hits are one event.
        q_min: The charge of a hit whose beta is 0.
        noise_weight: What the noise's mean beta counts for.
        backend: "torch" to use stock ops only.

    Returns:
        The loss of the potentials and that of beta, each [events], in float64 if `coords` is and otherwise
        in float32. There are gradients with respect to `coords` and `beta`.
    """
    coords = _arguments.coordinates(coords)
    coords = coords.to(_arguments.widened_type(coords.dtype))
    beta = _arguments.for_each_point(beta, "beta", coords)
    objects = _arguments.integers(
        _arguments.as_vector(objects, "objects", coords), "objects", beta.shape, coords
    )
    splits = _arguments.row_splits(row_splits, coords)
    q_min = _arguments.scalar(q_min, "q_min", coords)
    noise_weight = _arguments.scalar(noise_weight, "noise_weight", coords)

    values = (each.detach() for each in (coords, beta, q_min, noise_weight))
    event_of_hit, object_of_hit, centre_of_object, object_splits = find_objects(*values, objects, splits)
    rows, is_noise = torch.arange(coords.shape[0], device=coords.device), objects < 0
    own_centre = centre_of_object[object_of_hit]

    # A saturated sigmoid's 1 gets the charge of the float below it.
    below_one = 1 - torch.finfo(beta.dtype).eps / 2
    charges = torch.atanh(beta.clamp(max=below_one)).square() + q_min
    charges_as_centre = torch.where(is_noise, 0, charges)
    attraction = charges_as_centre[own_centre] * (coords - coords[own_centre]).square().sum(1)
    # One more event, without hits, holds the places that no object fills.
    repulsion, _ = _operators.repulsion(
        coords,
        coords[centre_of_object],
        charges_as_centre[centre_of_object],
        object_of_hit.int(),
        rows.int(),
        torch.cat([splits, splits[-1:]]),
        torch.cat([object_splits, splits[-1:]]),
        asks_for_twins(backend),
    )

    def mean(values: Tensor, among: Tensor) -> Tensor:
        """Return each event's mean. float32 would lose half its digits in a sum over 100,000 hits."""
        # It has a spare place, since Inductor cannot compile an index_add into a single one.
        zeros = coords.new_zeros(splits.shape[0], dtype=torch.float64)
        total = zeros.index_add(0, event_of_hit, torch.where(among, values, 0).double())
        count = zeros.index_add(0, event_of_hit, among.double())
        return (total / count.clamp(min=1))[:-1].to(coords.dtype)

    of_potentials = mean(charges * (attraction + repulsion), torch.ones_like(is_noise))
    of_beta = mean(1 - beta, (own_centre == rows) & ~is_noise) + noise_weight * mean(beta, is_noise)
    return of_potentials, of_beta


def _find_objects_outputs(*arguments: Tensor) -> tuple[Tensor, ...]:
    *_, objects, row_splits = arguments
    return tuple(
        each.new_empty(each.shape, dtype=torch.int64) for each in (objects, objects, objects, row_splits)
    )


@operator(_find_objects_outputs)
def find_objects(
    coords: Tensor, beta: Tensor, q_min: Tensor, noise_weight: Tensor, objects: Tensor, row_splits: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Check the loss's values, and number the objects through the batch. An event's noise counts as one.

    Returns:
        Each hit's event, each hit's object, each object's hit of the highest beta, and the row splits of the
        objects. The third has a place for each hit, so that its shape does not depend on values.
    """
    hits = len(coords)
    _checks.require_finite(coords, "coords")
    _checks.require((beta >= 0) & (beta <= 1), beta, "beta", "lie from 0 to 1")
    _checks.require(q_min.isfinite() & (q_min >= 0), q_min, "q_min", "be finite and at least 0")
    _checks.require_finite(noise_weight, "noise_weight")
    _checks.require_row_splits(_operators.on_host(row_splits), hits)

    rows, splits = torch.arange(hits, device=coords.device), row_splits.to(coords.device).contiguous()
    event_of_hit = torch.searchsorted(splits, rows, right=True) - 1
    _, small_numbers = torch.unique(objects.clamp(min=-1), return_inverse=True)
    keys, object_of_hit = torch.unique(event_of_hit * hits + small_numbers, return_inverse=True)
    object_splits = torch.searchsorted(keys, torch.arange(len(splits), device=coords.device) * hits)

    highest = beta.new_zeros(hits).scatter_reduce(0, object_of_hit, beta, "amax")
    candidates = torch.where(beta == highest[object_of_hit], rows, hits - 1)
    centre_of_object = torch.full_like(rows, hits - 1).scatter_reduce(0, object_of_hit, candidates, "amin")
    return event_of_hit, object_of_hit, centre_of_object, object_splits.to(row_splits.device)
