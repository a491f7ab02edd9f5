"""Quantised values are recognised by their scales, whatever a library calls those."""

import ml_dtypes
import numpy as np
import pytest

import weightsvc
from weightsvc import MismatchError

BYTES, PACKED = np.ones((4, 6), "int8"), np.ones((4, 6), "int32")
FLOAT8 = np.ones((4, 6), ml_dtypes.float8_e4m3fn)
ROWS, ONE = np.ones(4, "float32"), np.float32(0.5)


def first_as_floats(variables):
    """Cast the first of the variables with a recipe."""
    name = next(iter(variables))
    return weightsvc.Recipe([{"to": "w", "from": name, "steps": [{"cast": "float32"}]}]).apply(variables)["w"]


@pytest.mark.parametrize(
    "variables",
    [
        {"fc/weight": FLOAT8, "fc/scale_weight": ONE},
        {"fc/weight": FLOAT8, "fc/weight_scale_inv": np.ones((5, 1), "float32")},
        {"fc/weight": FLOAT8, "fc/weight_quantizer/_amax": ONE},
        {"fc/weight": BYTES, "fc/SCB": ROWS},
        {"weight": BYTES, "SCB": ROWS},
        {"fc/weight": BYTES.ravel(), "fc/weight/absmax": ROWS},
        {"fc/0": BYTES, "fc/1": np.ones(6, "float32")},
        {"fc/qweight": PACKED, "fc/qzeros": PACKED, "fc/scales": ROWS},
        {"fc/weight": PACKED.view("uint32"), "fc/scales": ROWS},
        {"fc/W_q": BYTES, "fc/zero": ROWS},
        {"experts/up_blocks": BYTES.view("uint8"), "experts/up_scales": BYTES.view("uint8")},
        {"fc/kernel": BYTES, "scales/fc/kernel": ROWS},
        {"table": BYTES, "scale_table": ROWS},
    ],
)
def test_a_cast_refuses_values_whose_scales_lie_beside_them(variables):
    with pytest.raises(MismatchError, match="quantised"):
        first_as_floats(variables)


@pytest.mark.parametrize(
    "variables",
    [
        {"fc/weight": FLOAT8, "fc/bias": ROWS},
        {"attention/bias": BYTES, "attention/masked_bias": ONE},
        {"block/mask": BYTES, "block/norm/scale": ROWS},
        {"attention/index": PACKED, "attention/table": ROWS, "attention/scale": ONE},
        {"labels": BYTES, "logit_scale": ONE},
        {"quantizer/fc/weight": FLOAT8},
    ],
)
def test_other_small_numbers_are_cast(variables):
    np.testing.assert_array_equal(first_as_floats(variables)[...], np.ones((4, 6)))
