"""The archives of `torch.export.save`, which are usually named .pt2. Only each program's state_dict is read.

Since PyTorch 2.9 a JSON file describes the tensors, and each storage is a member of the archive. Before that,
the state_dict was one member that `torch.save` wrote.
"""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.nests import Foreign, Leaf
from weightsvc._formats.headers import parse_object, parsing, read_whole
from weightsvc._formats.pytorch.calls import PickledTensor, Storage, unreadable, within_storage
from weightsvc._formats.pytorch.contents import Contents
from weightsvc._formats.pytorch.pickles import naturals
from weightsvc._formats.pytorch.reader import Saved, read_saved
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Folder, Stretch

_MARKER = re.compile(r"[^/]+/archive_format|serialized_exported_program\.json")
# The groups are the folder of the storages, and the program's name.
_DESCRIPTION = re.compile(r"([^/]+/data/weights/)([^/]+)_weights_config\.json")
_PICKLED = re.compile(r"[^/]+/data/weights/[^/]+\.pt|serialized_state_dict\.(pt|json)")
# By their numbers in the schema of torch.export.
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32",
    35: "uint64",
}  # fmt: skip
_STRIDED_LAYOUT = 7


def is_exported(members: Mapping[str, File]) -> bool:
    return any(map(_MARKER.fullmatch, members))


def read_exported(archive: Folder) -> Saved:
    """Parse the state_dict of an archive's program. If it has several, each lies under its program's name."""
    members = archive.files()
    descriptions = [match for path in members if (match := _DESCRIPTION.fullmatch(path))]
    if not descriptions:
        pickled = [file for path, file in members.items() if _PICKLED.fullmatch(path)]
        if len(pickled) == 1:
            return read_saved(pickled[0])
        if pickled:
            raise FormatError(f"{archive} holds several programs. Give the path of one, as in {pickled[0]}.")
        raise FormatError(
            f"{archive} holds no state_dict, as when AOTInductor has compiled it into the code. Save the "
            "program with `torch.export.save`."
        )

    tensors: dict[str, Any] = {}
    programs: dict[str, OrderedDict[str, Any]] = {}
    with parsing(archive, "archive of torch.export"):
        for match in descriptions:
            path, folder, program = match[0], match[1], match[2]
            config = parse_object(read_whole(members[path]), str(members[path])).get("config")
            if not isinstance(config, dict):
                raise MalformedError("it does not list its weights")
            programs[program] = OrderedDict()
            for name, description in config.items():
                key = name if len(descriptions) == 1 else f"{program}/{name}"
                key = key.encode(errors="backslashreplace").decode()
                tensor = tensors[key] = _parse_weight(description, folder, members)
                programs[program][name] = Foreign("a tensor") if tensor.why_unreadable else Leaf(key)
    nest = programs if len(programs) > 1 else programs.popitem()[1]
    storages = {path: Stretch(file, 0, file.size) for path, file in members.items()}
    return Saved(str(archive), Contents(tensors, {}, nest, {}, []), storages)


def _parse_weight(description: Any, folder: str, members: Mapping[str, File]) -> PickledTensor:
    match description:
        case {"use_pickle": True}:
            return unreadable("it is a subclass of Tensor that only its own code could rebuild")
        case {
            "path_name": str(name),
            "tensor_meta": {
                "dtype": int(dtype),
                "layout": layout,
                "sizes": list(sizes),
                "strides": list(strides),
                "storage_offset": offset,
            },
        } if len(sizes) == len(strides) and folder + name in members:
            path = folder + name
        case _:
            raise MalformedError("a weight has no description or no storage")
    if dtype not in _DTYPES or layout != _STRIDED_LAYOUT:
        return unreadable("its dtype or its layout has no array form")
    shape, size = _numbers(sizes), members[path].size
    if size == 0 and 0 not in shape:
        return unreadable("it was a fake tensor or on the meta device, and has no values")
    storage = Storage(path, "uint8", size, 0, None)
    [first] = _numbers([offset])
    return within_storage(PickledTensor(_DTYPES[dtype], shape, storage, first, _numbers(strides)))


def _numbers(listed: list[Any]) -> tuple[int, ...]:
    """Return numbers that are each written as {"as_int": 3}."""
    return naturals(tuple(each.get("as_int") if isinstance(each, dict) else None for each in listed))
