"""TensorFlow's element types."""

from weightsvc._checkpoint.dtypes import STRING, VARIANT

# By their numbers in TensorFlow's DataType. Quantized types are stored, and read, as plain integers.
DTYPES_BY_NUMBER = {
    1: "float32", 2: "float64", 14: "bfloat16", 19: "float16", 8: "complex64", 18: "complex128",
    6: "int8", 5: "int16", 3: "int32", 9: "int64", 4: "uint8", 17: "uint16", 22: "uint32", 23: "uint64",
    11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16",
    24: "float8_e5m2", 25: "float8_e4m3fn", 26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz", 29: "int4", 30: "uint4", 31: "int2", 32: "uint2", 33: "float4_e2m1fn",
    10: "bool", 7: STRING, 21: VARIANT,
}  # fmt: skip
# TensorFlow cannot copy between differing slices of other dtypes, float16 among them.
SLICEABLE_DTYPES = frozenset(
    {"bfloat16", "bool", "complex64", "complex128", "float32", "float64"}
    | {"int8", "int16", "int32", "int64", "uint8"}
)
QUANTISED_NUMBERS = frozenset({11, 12, 13, 15, 16})
