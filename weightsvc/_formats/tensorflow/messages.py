"""TensorFlow's protocol buffers, with only the fields that weightsvc uses.

The numbers and the types of the fields are TensorFlow's. The names are shortened, which the encoding allows.
"""

from weightsvc._formats.protobuf import Fields, declare

_MESSAGES: dict[str, Fields] = {
    # The `checkpoint` file, which is in text form.
    "CheckpointState": {"model_checkpoint_path": (1, "string")},
    # The records of a V2 index.
    "Version": {"producer": (1, "int32"), "min_consumer": (2, "int32")},
    "BundleHeader": {"num_shards": (1, "int32"), "endianness": (2, "int32"), "version": (3, "Version")},
    "Dimension": {"size": (1, "int64")},
    "Shape": {"dim": (2, ["Dimension"]), "unknown_rank": (3, "bool")},
    "Extent": {"start": (1, "int64"), "length": (2, "int64")},
    "Slice": {"extent": (1, ["Extent"])},
    "BundleEntry": {
        "dtype": (1, "int32"),
        "shape": (2, "Shape"),
        "shard_id": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "crc32c": (6, "fixed32"),
        "slices": (7, ["Slice"]),
    },
    # The object graph of a TensorFlow 2 checkpoint.
    "Attribute": {"name": (1, "bytes"), "full_name": (2, "bytes"), "checkpoint_key": (3, "bytes")},
    "Child": {"node_id": (1, "int32"), "local_name": (2, "bytes")},
    "Slot": {"variable_id": (1, "int32"), "kind": (2, "bytes"), "node_id": (3, "int32")},
    "Node": {"children": (1, ["Child"]), "attributes": (2, ["Attribute"]), "slots": (3, ["Slot"])},
    "ObjectGraph": {"nodes": (1, ["Node"])},
    # The two places where a SavedModel may have the config of Keras 2.
    "KerasNode": {"id": (2, "int32"), "metadata": (5, "bytes")},
    "KerasMetadata": {"nodes": (1, ["KerasNode"])},
    "UserObject": {"metadata": (3, "bytes")},
    "SavedObject": {"user_object": (4, "UserObject")},
    "SavedObjects": {"nodes": (1, ["SavedObject"])},
    "MetaGraph": {"objects": (7, "SavedObjects")},
    "SavedModel": {"meta_graphs": (2, ["MetaGraph"])},
    # A TensorProto whose values are raw bytes. Variants have their lengths first, as varints.
    "RawTensor": {"dtype": (1, "int32"), "shape": (2, "Shape"), "content": (4, "bytes")},
    # All of a SavedModel that tells which variables it needs. A map is declared as a list of its entries.
    "AttrValue": {"dtype": (6, "int32"), "shape": (7, "Shape"), "tensor": (8, "bytes")},
    "AttrEntry": {"key": (1, "bytes"), "value": (2, "AttrValue")},
    "Op": {"name": (1, "bytes"), "op": (2, "bytes"), "inputs": (3, ["bytes"]), "attrs": (5, ["AttrEntry"])},
    "Named": {"name": (1, "bytes")},
    "Function": {"signature": (1, "Named"), "ops": (3, ["Op"])},
    "Library": {"functions": (1, ["Function"])},
    "Graph": {"ops": (1, ["Op"]), "library": (2, "Library")},
    "SavedVariable": {"dtype": (1, "int32"), "shape": (2, "Shape"), "name": (6, "bytes")},
    "WholeObject": {
        "children": (1, ["Child"]),
        "slots": (3, ["Slot"]),
        "variable": (7, "SavedVariable"),
        "saveables": (11, ["Named"]),
    },
    "Captures": {"node_ids": (2, ["int32"])},
    "CapturesEntry": {"name": (1, "bytes"), "value": (2, "Captures")},
    "WholeObjects": {"nodes": (1, ["WholeObject"]), "functions": (2, ["CapturesEntry"])},
    "Asset": {"filename": (2, "bytes")},
    "WholeMetaGraph": {"graph": (2, "Graph"), "assets": (6, ["Asset"]), "objects": (7, "WholeObjects")},
    "WholeSavedModel": {"meta_graphs": (2, ["WholeMetaGraph"])},
    # A TensorProto in a V1 checkpoint. Its floats are always a packed list, which has the bytes of an array.
    "V1Values": {
        "floats": (5, "bytes"),
        "doubles": (6, "bytes"),
        "ints": (7, ["int32"]),
        "strings": (8, ["bytes"]),
        "float_pairs": (9, "bytes"),
        "longs": (10, ["int64"]),
        "bools": (11, ["bool"]),
        "double_pairs": (12, "bytes"),
        "halves": (13, ["int32"]),
    },
    # A TensorProto in a graph. Its floats are declared as integers of the same width, which keeps their bits.
    "TensorValues": {
        "floats": (5, ["fixed32"]),
        "doubles": (6, ["fixed64"]),
        "ints": (7, ["int32"]),
        "strings": (8, ["bytes"]),
        "float_pairs": (9, ["fixed32"]),
        "longs": (10, ["int64"]),
        "bools": (11, ["bool"]),
        "double_pairs": (12, ["fixed64"]),
        "halves": (13, ["int32"]),
        "uints": (16, ["uint32"]),
        "ulongs": (17, ["uint64"]),
        "float8s": (18, "bytes"),
    },
    # The records of a V1 checkpoint.
    "V1Slice": {"tensor": (3, "V1Values")},
    "V1Tensor": {
        "name": (1, "bytes"),
        "shape": (2, "Shape"),
        "dtype": (3, "int32"),
        "slices": (4, ["Slice"]),
    },
    "V1Listing": {"tensors": (1, ["V1Tensor"])},
    "V1Record": {"listing": (1, "V1Listing"), "slice": (2, "V1Slice")},
}
_CLASSES = declare(_MESSAGES)

BundleHeader = _CLASSES["BundleHeader"]
BundleEntry = _CLASSES["BundleEntry"]
CheckpointState = _CLASSES["CheckpointState"]
ObjectGraph = _CLASSES["ObjectGraph"]
KerasMetadata = _CLASSES["KerasMetadata"]
SavedModel = _CLASSES["SavedModel"]
RawTensor = _CLASSES["RawTensor"]
WholeSavedModel = _CLASSES["WholeSavedModel"]
V1Record = _CLASSES["V1Record"]
TensorValues = _CLASSES["TensorValues"]
