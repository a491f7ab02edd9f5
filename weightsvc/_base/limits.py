"""Limits on what is read and stored. Each lies well above real models; docs/reference.md lists them."""

MIB = 1 << 20

MAX_NAME_BYTES = 1024
MAX_LABEL_LENGTH = 128
MAX_RANK = 32
MAX_VARIABLE_BYTES = 1 << 50
MAX_VARIABLES = 1_000_000
MAX_PARENTS, MAX_PARENT_LENGTH = 32, 1024
MAX_PARTS = 1_000_000
MAX_SPLIT_AXES = 8
MAX_METADATA_BYTES = 1 * MIB
MAX_METADATA_DEPTH = 32
MAX_MANIFEST_BYTES = 512 * MIB
# Only chunks of strings come near this: the others hold at most 1 MiB.
MAX_CHUNK_BYTES = 128 * MIB
# This bounds a file's index or object graph.
MAX_HEADER_BYTES = 100 * MIB
MAX_PICKLE_OPCODES = 3_000_000
# A model of 70B parameters with Adam on 512 ranks has 1.1 million chunks in a torch.distributed.checkpoint.
MAX_DISTRIBUTED_CHUNKS = 2_000_000
# This bounds the fields of an ONNX, TFLite, msgpack or frozen TensorFlow file, apart from the values.
MAX_GRAPH_FIELDS = 5_000_000
MAX_SCOPE_DEPTH = 256
# A compressed file may unpack to this many bytes, or to this many times its size if that is more.
FREE_EXPANSION_BYTES = 256 * MIB
MAX_EXPANSION = 200
# By default, gc frees a version or a blob only this many days after it has first found it dead.
GRACE_DAYS = 7
