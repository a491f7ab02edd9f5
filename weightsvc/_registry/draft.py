"""Draft: one version that many processes write."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from weightsvc._base.errors import FormatError
from weightsvc._base.names import check_name, check_unreserved
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of
from weightsvc._checkpoint.memory import checkpoint_from_values
from weightsvc._checkpoint.reader import check_size
from weightsvc._registry.backend import Backend, DraftPart, Written, check_fits
from weightsvc._registry.push import Bases, send_block
from weightsvc._registry.refs import LATEST, check_tag


class Draft:
    """A version in the making, which nobody sees before its commit. Get one from `Registry.draft`."""

    def __init__(self, backend: Backend, model: str, name: str) -> None:
        self._backend, self._model, self._name = backend, model, name
        self._upload = backend.drafts.join(model, name)

    @functools.cached_property
    def _bases(self) -> Bases:
        return Bases(self._backend, self._model)

    def __getstate__(self) -> dict[str, Any]:
        # `Bases` holds open versions, and a copy makes its own.
        return {name: value for name, value in vars(self).items() if name != "_bases"}

    def write(
        self,
        name: str,
        block: Any,
        offset: Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        *,
        replace: bool = False,
    ) -> None:
        """Write the box at `offset` of a variable whose whole shape is `shape`; by default, all of it.

        Writing the same bytes again is harmless. Other bytes are a ConflictError unless `replace` is set,
        and always once the draft is committed.
        """
        check_unreserved(check_name(name))
        values = block if isinstance(block, Variable) else checkpoint_from_values({name: block})[name]
        if shape is None and offset is not None:
            raise FormatError(f"An offset in {name!r} needs `shape` too: that of the whole variable.")
        origin = (0,) * len(values.shape) if offset is None else _check_axes("offset", offset)
        variable_shape = values.shape if shape is None else _check_axes("shape", shape)
        part = DraftPart(name, dtype_of(values), origin, values.shape, variable_shape)
        check_size(name, part.dtype, part.variable_shape)
        check_fits(part)
        written = Written(
            part, send_block(values, part, self._backend, self._model, self._upload, self._bases)
        )
        self._backend.drafts.add(self._model, self._name, self._upload, written, replace=replace)

    def parts(self) -> list[DraftPart]:
        """List what all writers have written, by name and offset."""
        parts = self._backend.drafts.list_parts(self._model, self._name)
        return sorted(parts, key=lambda part: (part.name, part.offset))

    def discard(self, name: str, offset: Sequence[int] | None = None) -> None:
        """Forget the part at `offset`, or all parts of the variable."""
        place = None if offset is None else _check_axes("offset", offset)
        self._backend.drafts.discard(self._model, self._name, check_name(name), place)

    def abort(self) -> None:
        """Forget the whole draft. Its name is then free for another."""
        self._backend.drafts.abort(self._model, self._name)

    def commit(
        self,
        tag: str | None = None,
        *,
        expect: Iterable[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Publish the draft as the model's next version. Committing again returns that same version.

        Args:
            expect: The names that must have been written. By default they are those of the model's latest
                version, so that the commit is refused if a variable's only writer has died.

        Raises:
            MismatchError: The parts leave a gap or overlap, or an expected name is absent. The draft stays
                open.
        """
        if isinstance(expect, str):
            expect = [expect]
        version = self._backend.drafts.commit(
            self._model,
            self._name,
            None if tag in (None, LATEST) else check_tag(tag),
            None if expect is None else list(map(check_name, expect)),
            None if metadata is None else check_metadata(metadata),
        )
        return self._backend.open_version(self._model, str(version.number))

    def __repr__(self) -> str:
        return f"<weightsvc.Draft {self._name!r} of {self._model!r} in {self._backend.location}>"


def _check_axes(argument: str, values: Any) -> Shape:
    """Return an offset or a shape as a tuple of integers, or raise FormatError."""
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = None
    if numbers is None or any(number < 0 for number in numbers):
        raise FormatError(
            f"`{argument}` must list an integer of 0 or more for each axis, but is {values!r:.80}."
        )
    return numbers
