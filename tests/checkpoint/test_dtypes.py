"""The table of dtypes, and the late import of ml_dtypes."""

import subprocess
import sys

import pytest

import weightsvc
from tests.values import assert_same, counting
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES


def test_itemsizes_are_those_of_the_dtypes():
    assert {name: dtype.itemsize for name, dtype in DTYPES.items()} == ITEMSIZES


@pytest.mark.parametrize(
    "suffix",
    ["safetensors", pytest.param("h5", marks=pytest.mark.slow), pytest.param("ckpt", marks=pytest.mark.slow)],
)
def test_ml_dtypes_is_imported_for_values_but_not_for_listings(suffix, tmp_path):
    values = {"half": counting(2, 3, dtype="bfloat16"), "full": counting(2, 3)}
    weightsvc.save(values, "net").export(path := tmp_path / f"net.{suffix}")
    code = """
import sys, weightsvc
from weightsvc._cli import app
for source in ("net", "net:1", sys.argv[1]):
    app(["ls", source], standalone_mode=False)
assert "ml_dtypes" not in sys.modules
weightsvc.save(weightsvc.open(sys.argv[1]), "net")
"""
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert_same(weightsvc.open("net:2")["half"][...], values["half"])
