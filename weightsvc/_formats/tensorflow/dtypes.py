"""TensorFlow's element types, and what its files and its ops do with each."""

from weightsvc._checkpoint.dtypes import STRING, VARIANT

# By their numbers in TensorFlow's DataType. Quantised types are stored, and read, as plain integers.
DTYPES_BY_NUMBER = {
    1: "float32", 2: "float64", 14: "bfloat16", 19: "float16", 8: "complex64", 18: "complex128",
    6: "int8", 5: "int16", 3: "int32", 9: "int64", 4: "uint8", 17: "uint16", 22: "uint32", 23: "uint64",
    11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16",
    24: "float8_e5m2", 25: "float8_e4m3fn", 26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz", 29: "int4", 30: "uint4", 31: "int2", 32: "uint2", 33: "float4_e2m1fn",
    10: "bool", 7: STRING, 21: VARIANT,
}  # fmt: skip
QUANTISED_NUMBERS = frozenset({11, 12, 13, 15, 16})
NUMBERS_BY_DTYPE = {
    dtype: number for number, dtype in DTYPES_BY_NUMBER.items() if number not in QUANTISED_NUMBERS
}

# The dtypes that TensorFlow can restore in other slices than they were saved in. float16 is not among them.
SLICEABLE_DTYPES = frozenset(
    {"bfloat16", "bool", "complex64", "complex128", "float32", "float64"}
    | {"int8", "int16", "int32", "int64", "uint8"}
)

# The field of a TensorProto that lists the values of each dtype, by its name in messages.py.
LIST_FIELDS = {
    "float32": "floats", "float64": "doubles", "complex64": "float_pairs", "complex128": "double_pairs",
    "float16": "halves", "bfloat16": "halves", "int64": "longs", "uint32": "uints", "uint64": "ulongs",
    "int8": "ints", "int16": "ints", "int32": "ints", "uint8": "ints", "uint16": "ints",
    "int4": "ints", "uint4": "ints", "int2": "ints", "uint2": "ints", "bool": "bools", STRING: "strings",
}  # fmt: skip
