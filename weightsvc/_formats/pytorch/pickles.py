"""Reading a pickle as inert data. What the pickle names is never imported, called or changed.

A quick first pass holds the pickle to the limits, before anything is built. Then `pickletools` splits it into
opcodes, and `Machine` runs them on a stack, as `pickle` would. Numbers, strings and tuples come out as
themselves. A class or a function comes out as a `Global`, and every other object as a `PickledObject` that
records how it would have been made.
"""

import contextlib
import pickle
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import FREE_EXPANSION_BYTES, MAX_HEADER_BYTES, MAX_PICKLE_OPCODES, MAX_RANK
from weightsvc._checkpoint.boxes import Shape
from weightsvc._io.checksums import MalformedError

_MAX_NAME_LENGTH = 200
# The opcodes that push a constant, a plain container, and their own argument.
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_BUILT_INS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set, "LIST": list, "FROZENSET": frozenset}
_LITERALS = frozenset({
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
})  # fmt: skip
# The bytes of the argument that follows each opcode but STOP. A negative size is one of pickletools' codes,
# for an argument that ends with its line, or that starts with its own length.
_ARGUMENT_SIZES = {
    opcode.code.encode("latin-1"): opcode.arg.n if opcode.arg else 0
    for opcode in pickletools.opcodes
    if opcode.name != "STOP"
}
# The bytes of such a length.
_LENGTH_SIZES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_WITH_TWO_LINES = (pickle.GLOBAL, pickle.INST)
# What fills a gap in the numbers of the shared objects.
_UNUSED = object()


@dataclass(frozen=True)
class Global:
    """A class or a function that the pickle refers to."""

    # As MODULE.NAME.
    name: str


@dataclass(eq=False, slots=True)
class PickledObject:
    """The recipe for an object: call `factory(*arguments)`, add the pairs and the items, and set the state.

    A plain dict, list or set has no factory. The pickle is not trusted, so any field may hold anything.
    """

    factory: Any = None
    arguments: Any = ()
    # Keys are never hashed, since hashing tuples that share their parts can take for ever.
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)
    state: Any = None
    # The type of a plain dict, list or set.
    built_in: type | None = None


# The factory of an object that lies outside the pickle, as a storage does. Its arguments are its id.
PERSISTENT = Global("a persistent id")


def name_of(value: Any) -> str:
    """Return the name of a class or a function, or "" for any other value."""
    return value.name if isinstance(value, Global) else ""


def naturals(value: Any) -> Shape:
    """Return a pickled tuple or `torch.Size` of natural numbers. Raise MalformedError for anything else."""
    # A torch.Size is a call with the tuple as its one argument.
    match value:
        case PickledObject(arguments=(sizes,)):
            value = sizes
    if isinstance(value, tuple):
        # One axis beyond the limit is kept, so that the limit is what gets reported.
        numbers = value[: MAX_RANK + 1]
        for number in numbers:
            if type(number) is not int or not 0 <= number < 2**63:
                break
        else:
            return numbers
    raise MalformedError("a tensor's shape or strides are not natural numbers")


class Work:
    """Hands out the members of a pickle's objects, and raises LimitError once that has been too much.

    Any number of objects may share one long list or text, so a pickle's size does not bound the work on it.
    """

    def __init__(self, label: object) -> None:
        self.label = label
        self._members_left = MAX_PICKLE_OPCODES
        self._bytes_left = FREE_EXPANSION_BYTES

    def count(self, members: int) -> None:
        self._members_left -= members
        self._check()

    def count_bytes(self, size: int) -> None:
        self._bytes_left -= size
        self._check()

    def items_of(self, node: Any) -> list[Any]:
        items = node.items if isinstance(node, PickledObject) else []
        self.count(len(items))
        return items

    def pairs_of(self, node: Any) -> list[tuple[Any, Any]]:
        if not isinstance(node, PickledObject):
            return []
        pairs = node.pairs
        match node:
            # Python 2 passed the pairs of an OrderedDict to its class, as a list of lists.
            case PickledObject(Global("collections.OrderedDict"), (listed,)):
                pairs = [_as_pair(pair) for pair in self.items_of(listed)] + pairs
        self.count(len(node.pairs))
        return pairs

    def fields_of(self, node: Any) -> dict[str, Any]:
        """Return the members of a dict whose keys are text."""
        return {key: value for key, value in self.pairs_of(node) if isinstance(key, str)}

    def attributes_of(self, node: PickledObject) -> dict[str, Any]:
        match node.state:
            # An object with slots has a second dict for those.
            case (attributes, slots):
                return self.fields_of(attributes) | self.fields_of(slots)
        return self.fields_of(node.state)

    def _check(self) -> None:
        if self._members_left < 0 or self._bytes_left < 0:
            raise LimitError(
                f"What {self.label} shares expands beyond the limits on variables and their names."
            )


def _as_pair(node: Any) -> tuple[Any, Any]:
    match node:
        case PickledObject(items=[key, value]):
            return key, value
    raise MalformedError("a mapping is not made of pairs")


def read_pickle(stream: BinaryIO, label: object) -> Any:
    """Read one pickle, and leave the stream at its end. Raise MalformedError if it is damaged."""
    data = _bytes_of_pickle(stream, label, MAX_PICKLE_OPCODES)
    machine = Machine(len(data))
    with reporting_damage():
        for opcode, argument, _ in pickletools.genops(data):
            machine.run(opcode.name, argument)
        return machine.stack.pop()


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Turn what `pickletools` and the Machine raise on a damaged pickle into a MalformedError."""
    try:
        yield
    # An old string with a bad escape gives a warning, which a program may have made an error.
    except (ValueError, LookupError, AttributeError, DeprecationWarning) as error:
        raise MalformedError(f"its pickle is cut short or damaged ({error!s:.80})") from None


def _bytes_of_pickle(stream: BinaryIO, label: object, max_opcodes: int) -> bytes:
    """Read up to the pickle's end, or to what is no opcode. Raise LimitError if that is too far."""
    data = bytearray()
    for _ in range(max_opcodes + 1):
        code = stream.read(1)
        data += code
        size = _ARGUMENT_SIZES.get(code)
        if size == 0:
            continue
        if size is None:
            return bytes(data)
        if size > 0:
            data += stream.read(size)
        else:
            # Whatever length the pickle claims, no more is read than it takes to pass the limit.
            data += _sized_argument(stream, code, max(MAX_HEADER_BYTES - len(data), 0) + 1)
        if len(data) > MAX_HEADER_BYTES:
            raise LimitError(f"The pickle in {label} is beyond the limit of {MAX_HEADER_BYTES} bytes.")
    raise LimitError(f"The pickle in {label} is beyond the limit of {max_opcodes} opcodes.")


def _sized_argument(stream: BinaryIO, code: bytes, max_bytes: int) -> bytes:
    """Read the argument of an opcode whose size is not fixed, or about `max_bytes` of it."""
    if length_size := _LENGTH_SIZES.get(_ARGUMENT_SIZES[code]):
        length = stream.read(length_size)
        return length + stream.read(min(int.from_bytes(length, "little"), max_bytes))
    line = stream.readline(max_bytes)
    if code in _WITH_TWO_LINES:
        line += stream.readline(max_bytes - len(line))
    return line


class Machine:
    """Pickle's stack machine. It runs within `reporting_damage`, on a pickle of `size` bytes."""

    def __init__(self, size: int) -> None:
        self._highest_number = min(size, MAX_PICKLE_OPCODES)
        self.stack: list[Any] = []
        # The height of the stack at each MARK that is still open.
        self._marks: list[int] = []
        # The objects that the pickle may refer to again, by number. Pickle's own word for this is "memo".
        self.shared: list[Any] = []

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._share(argument, stack[-1])
            case "MEMOIZE":
                self.shared.append(stack[-1])
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._shared_as(argument))
            case "MARK":
                self._marks.append(len(stack))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                stack[-1].items.extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                stack[-1].pairs.extend(_pairs_of(items))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            # POP removes a mark instead, if that is on top.
            case "POP" if self._marks[-1:] != [len(stack)]:
                stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _:
                stack.append(self._build(opcode, argument))

    def _share(self, number: int, value: Any) -> None:
        # Writers count upward, but some start at 1 or leave gaps.
        if not 0 <= number <= self._highest_number:
            raise IndexError("it numbers more objects than it can hold")
        if number >= len(self.shared):
            self.shared += [_UNUSED] * (number + 1 - len(self.shared))
        self.shared[number] = value

    def _shared_as(self, number: int) -> Any:
        if number < 0 or self.shared[number] is _UNUSED:
            raise IndexError("it refers to an object that it does not have")
        return self.shared[number]

    def _build(self, opcode: str, argument: Any) -> Any:
        """Return the value that an opcode pushes, after popping what it is made of."""
        match opcode:
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                return PickledObject(built_in=_BUILT_INS[opcode])
            case "LIST" | "FROZENSET":
                return PickledObject(items=self._pop_to_mark(), built_in=_BUILT_INS[opcode])
            case "DICT":
                return PickledObject(pairs=_pairs_of(self._pop_to_mark()), built_in=dict)
            case "GLOBAL":
                return _global_of(argument)
            case "STACK_GLOBAL":
                module, name = self._pop(2)
                if not (isinstance(module, str) and isinstance(name, str)):
                    raise ValueError("a name is no text")
                return Global(f"{module[:_MAX_NAME_LENGTH]}.{name[:_MAX_NAME_LENGTH]}")
            case "REDUCE" | "NEWOBJ":
                factory, arguments = self._pop(2)
                return PickledObject(factory, arguments)
            case "NEWOBJ_EX":
                factory, arguments, keywords = self._pop(3)
                return PickledObject(factory, (arguments, keywords))
            case "INST":
                return PickledObject(_global_of(argument), tuple(self._pop_to_mark()))
            case "OBJ":
                factory, *arguments = self._pop_to_mark()
                return PickledObject(factory, tuple(arguments))
            case "PERSID":
                return PickledObject(PERSISTENT, argument)
            case "BINPERSID":
                return PickledObject(PERSISTENT, self.stack.pop())
            case "DUP":
                return self.stack[-1]
            case "EXT1" | "EXT2" | "EXT4":
                return Global(f"copyreg.extension_{argument}")
        return _CONSTANTS[opcode]

    def _pop(self, count: int) -> list[Any]:
        if count > len(self.stack):
            raise IndexError("its stack is empty")
        return self._pop_from(len(self.stack) - count)

    def _pop_to_mark(self) -> list[Any]:
        return self._pop_from(self._marks.pop())

    def _pop_from(self, start: int) -> list[Any]:
        popped = self.stack[start:]
        del self.stack[start:]
        return popped


def _pairs_of(keys_and_values: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def _global_of(argument: str) -> Global:
    """Return the Global for an opcode's argument, which `pickletools` gives as "MODULE NAME"."""
    return Global(argument[:_MAX_NAME_LENGTH].replace(" ", "."))
