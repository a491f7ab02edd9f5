"""Reading a pickle that consists mostly of small objects, as the metadata of many ranks does.

That metadata has three objects for each chunk, which take about 70 opcodes. A million chunks would be far too
slow and too large to read one opcode at a time. But from protocol 4 on, all those objects are spelt alike,
and their attributes repeat. So one regular expression takes each object whole, as a Record, and the opcodes
of each distinct attribute are run only once. All else in the pickle is read as pickles.py reads it.
"""

import io
import pickle
import pickletools
import re
from typing import Any

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_PICKLE_OPCODES
from weightsvc._formats.pytorch.pickles import (
    Machine,
    PickledObject,
    name_of,
    naturals,
    read_pickle,
    reporting_damage,
)

# The opcodes by pickle's names: BINGET or LONG_BINGET.
_SHARED = rb"(?:h.|j....)"
# BININT1, BININT2, BININT or LONG1.
_NUMBER = rb"(?:K.|M..|J....|\x8a\x05.{5}|\x8a\x06.{6})"
# SHORT_BINUNICODE and MEMOIZE.
_TEXT = rb"\x8c.[ -~]{0,255}+\x94"
# EMPTY_TUPLE, or numbers and TUPLE1 to TUPLE3, or MARK, numbers and TUPLE.
_TUPLE = rb"(?:\)|%b{1,3}+[\x85-\x87]\x94|\(%b{4,32}+t\x94)" % (_NUMBER, _NUMBER)
# A call of a class with one tuple, which is how a torch.Size is pickled.
_SIZE = rb"%b%b\x85\x94R\x94" % (_SHARED, _TUPLE)
# A name that was used before, and a value.
_ATTRIBUTE = rb"(%b(?:%b|%b|%b|%b|N))" % (_SHARED, _NUMBER, _SIZE, _SHARED, _TEXT)
# EMPTY_TUPLE and NEWOBJ make an object. EMPTY_DICT and MARK start its state.
_START = b")\x81\x94}\x94("
# The object's class, two or three attributes, SETITEMS and BUILD.
_RECORD = re.compile(
    rb"%b%b%b%b%b?ub" % (_SHARED, re.escape(_START), _ATTRIBUTE, _ATTRIBUTE, _ATTRIBUTE), re.DOTALL
)


class Record(tuple[tuple[str, Any], ...]):
    """The names and values of a small object's attributes. A torch.Size among them is a tuple."""

    __slots__ = ()


def count_objects(data: bytes) -> int:
    """Return quickly how many Records a pickle has at most."""
    return data.count(_START)


def read_with_records(data: bytes, label: object) -> Any:
    """Return what `read_pickle` would, but with a Record for most small objects.

    The limit on opcodes counts only those that are run. The caller must limit the number of Records.
    """
    if _START not in data:
        # This refuses a long pickle before it builds anything.
        return read_pickle(io.BytesIO(data), label)
    with reporting_damage():
        return _Reading(data, label).run()


class _Reading:
    def __init__(self, data: bytes, label: object) -> None:
        self._data = data
        self._label = label
        self._machine = Machine(len(data))
        self._opcodes_left = MAX_PICKLE_OPCODES
        # By the opcodes of an attribute: its name and value, and what they add to the shared objects.
        self._attributes: dict[bytes, tuple[tuple[str, Any], list[Any]]] = {}
        # By the opcodes of all its attributes: what a Record adds to the shared objects, itself first.
        self._records: dict[tuple[bytes, ...], list[Any]] = {}

    def run(self) -> Any:
        stream = io.BytesIO(self._data)
        upcoming = self._next_record(0)
        for opcode, argument, _ in pickletools.genops(stream):
            self._run(opcode.name, argument)
            # A match counts only where an opcode starts, since a text may hold the same bytes.
            if stream.tell() >= upcoming:
                stream.seek(self._take_records(stream.tell()))
                upcoming = self._next_record(stream.tell())
        return self._machine.stack.pop()

    def _run(self, opcode: str, argument: Any) -> None:
        self._opcodes_left -= 1
        if self._opcodes_left < 0:
            raise LimitError(
                f"The pickle in {self._label} is beyond the limit of {MAX_PICKLE_OPCODES} opcodes, apart "
                "from those of its chunks."
            )
        self._machine.run(opcode, argument)

    def _next_record(self, position: int) -> int:
        """Return the earliest position at which the next Record may start, or one beyond the data."""
        found = self._data.find(_START, position)
        # The class comes first, and takes up to five bytes.
        return len(self._data) + 1 if found < 0 else found - 5

    def _take_records(self, position: int) -> int:
        """Push the Records that follow each other from a position on, and return where the last one ends."""
        stack, shared, known = self._machine.stack, self._machine.shared, self._attributes
        while match := _RECORD.match(self._data, position):
            codes = match.groups()
            # Only the boxes of chunks repeat as a whole. They have two attributes.
            may_repeat = codes[2] is None
            if may_repeat and (repeated := self._records.get(codes)):
                shared += repeated
                stack.append(repeated[0])
            else:
                # The pickle numbers the object and the dict of its state before the attributes.
                number = len(shared)
                shared += (None, None)
                attributes = []
                for code in filter(None, codes):
                    if found := known.get(code):
                        shared += found[1]
                        attributes.append(found[0])
                    else:
                        attributes.append(self._run_attribute(code))
                shared[number] = record = Record(attributes)
                stack.append(record)
                if may_repeat:
                    self._records[codes] = shared[number:]
            position = match.end()
        return position

    def _run_attribute(self, code: bytes) -> tuple[str, Any]:
        stack, shared = self._machine.stack, self._machine.shared
        height, first_added = len(stack), len(shared)
        for opcode, argument, _ in pickletools.genops(code + pickle.STOP):
            if opcode.name != "STOP":
                self._run(opcode.name, argument)
        name, value = stack[height:]
        del stack[height:]
        if not isinstance(name, str):
            raise ValueError("the name of an attribute is no text")
        if isinstance(value, PickledObject) and name_of(value.factory) == "torch.Size":
            value = naturals(value)
        self._attributes[code] = (name, value), shared[first_added:]
        return self._attributes[code][0]
