"""Hypothesis strategies that several suites use."""

from hypothesis import strategies as st

from weightsvc._checkpoint.boxes import Box, whole


@st.composite
def tilings(draw, shape, max_cuts=6):
    """Parts that tile a shape, irregular on every axis."""
    parts = [whole(shape)]
    for _ in range(draw(st.integers(0, max_cuts)) if shape else 0):
        place, axis = draw(st.integers(0, len(parts) - 1)), draw(st.integers(0, len(shape) - 1))
        offset, size = parts[place]
        if size[axis] > 1:
            at = draw(st.integers(1, size[axis] - 1))
            parts[place : place + 1] = [
                Box(offset, _with(size, axis, at)),
                Box(_with(offset, axis, offset[axis] + at), _with(size, axis, size[axis] - at)),
            ]
    return parts


@st.composite
def indices(draw, shape):
    """What may stand between the brackets: integers, slices, lists, None and an Ellipsis."""
    list_length = draw(st.integers(0, 4))

    def item(size):
        position = st.integers(-size, size - 1)
        return st.one_of(
            st.slices(size), position, st.lists(position, min_size=list_length, max_size=list_length)
        )

    items = [draw(item(size)) for size in shape]
    start = draw(st.integers(0, len(items)))
    if draw(st.booleans()):
        items[start : draw(st.integers(start, len(items)))] = [...]
    elif draw(st.booleans()):
        items = items[:start]
    if draw(st.integers(0, 5)) == 0:
        items.insert(draw(st.integers(0, len(items))), None)
    return tuple(items)


def slices_of(box):
    return tuple(slice(start, start + size) for start, size in zip(*box, strict=True))


def _with(values, axis, value):
    return (*values[:axis], value, *values[axis + 1 :])
