"""Reading the NumPy arrays and bytes that lie within a pickle itself, and not in a storage beside it."""

import re
from typing import Any

import numpy as np

from weightsvc._checkpoint.dtypes import DTYPES, Array
from weightsvc._checkpoint.nests import Special
from weightsvc._formats.pytorch.pickles import Global, PickledObject, Work, name_of, naturals
from weightsvc._formats.tensors import is_numeric
from weightsvc._io.checksums import MalformedError

# NumPy 1 pickles these functions under numpy.core, and NumPy 2 under numpy._core.
_ARRAY_FACTORY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
_SCALAR_FACTORY = re.compile(r"numpy\._?core\.multiarray\.scalar")
# The dtypes of numbers, of text and of objects, as NumPy pickles them.
_DTYPE_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][1-9][0-9]{0,6}|O[48]")


def is_array(node: Any) -> bool:
    return isinstance(node, PickledObject) and _ARRAY_FACTORY.fullmatch(name_of(node.factory)) is not None


def parse_array(node: Any, work: Work) -> Array | None:
    """Return an array of numbers or of text. Return None for any other, such as one of records."""
    if not is_array(node):
        return None
    try:
        match node.arguments, node.state:
            case _, (_, shape, dtype, is_fortran, data):
                return _elements(data, dtype, work).reshape(naturals(shape), order="F" if is_fortran else "C")
            # Protocol 5 has these two forms.
            case (data, dtype, shape, "K", tuple(axes)), None:
                return _elements(data, dtype, work).reshape(naturals(shape)).transpose(naturals(axes))
            case (data, dtype, shape, "C" | "F" as order, *_), None:
                return _elements(data, dtype, work).reshape(naturals(shape), order=order)
    except (ValueError, MalformedError):
        pass
    return None


def parse_scalar(node: PickledObject, work: Work) -> Special | None:
    """Return what stands in a nest for one of NumPy's scalars, or None if the node is no such scalar."""
    match node.arguments:
        case (dtype, data) if _SCALAR_FACTORY.fullmatch(name_of(node.factory)):
            try:
                element = _elements(data, dtype, work)
                # The types of ml_dtypes are known only by their names, and those of text only by their codes.
                name = element.dtype.name if is_numeric(element.dtype.name) else element.dtype.str
                return Special("numpy.scalar", (element.item(), name))
            except ValueError:
                pass
    return None


def _elements(data: Any, pickled_dtype: Any, work: Work) -> Array:
    """Return an array's elements as a vector. Raise ValueError unless they are numbers or valid text."""
    dtype = parse_dtype(pickled_dtype)
    if dtype is None:
        raise ValueError("the dtype is not known")
    if dtype.kind == "O":
        items = work.items_of(data)
        if not all(isinstance(item, str) for item in items):
            raise ValueError("the objects are no texts")
        work.count_bytes(sum(map(len, items)))
        # A lone surrogate raises here.
        "".join(items).encode()
        return np.array(items, object)
    raw = parse_bytes(data, work)
    if raw is None:
        raise ValueError("the elements are no bytes")
    if dtype.kind == "U":
        # NumPy does not check that the elements are valid Unicode.
        raw.decode("utf-32-be" if dtype.str.startswith(">") else "utf-32-le")
    elements = np.frombuffer(raw, dtype)
    if dtype.kind in "SU":
        work.count(elements.size)
    return elements


def parse_dtype(node: Any) -> np.dtype[Any] | None:
    """Return a dtype of numbers, text or objects, or None if the node is no such dtype."""
    match node:
        case PickledObject(Global("numpy.dtype"), (str(code), *_), state=(_, "<" | ">" | "|" as order, *_)):
            if _DTYPE_CODE.fullmatch(code):
                return np.dtype(object if code.startswith("O") else order + code)
        case PickledObject(Global("numpy.dtype"), (Global(name), *_)):
            if is_numeric(name := name.removeprefix("ml_dtypes.")):
                return DTYPES[name]
    return None


def parse_bytes(node: Any, work: Work) -> bytes | None:
    """Return the bytes that a node stands for, or None."""
    match node:
        # Protocol 2 has no bytes, and writes a call that encodes a text. Python 2's bytes are read as text.
        case PickledObject(Global("_codecs.encode"), (str(text), "latin1")) | str(text):
            work.count_bytes(len(text))
            try:
                return text.encode("latin-1")
            except UnicodeEncodeError:
                return None
        case PickledObject(Global("__builtin__.bytes" | "builtins.bytes"), ()):
            return b""
        case bytes() | bytearray():
            work.count_bytes(len(node))
            return bytes(node)
    return None
