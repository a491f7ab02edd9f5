"""Parsing refs, and telling them from paths."""

import pytest

import weightsvc
from weightsvc import FormatError, NotFoundError
from weightsvc._registry.refs import Ref, parse_ref


@pytest.mark.parametrize(
    ("text", "ref"),
    [
        ("net", Ref("net")),
        ("net.v2:prod", Ref("net.v2", "prod")),
        ("net@0123abcd", Ref("net", "@0123abcd")),
        ("HTTP://LocalHost:80/net:7", Ref("net", "7", "http://localhost")),
        ("https://[::1]:8470/team/net:7", Ref("net", "7", "https://[::1]:8470/team")),
    ],
)
def test_refs(text, ref):
    assert parse_ref(text) == ref
    assert parse_ref(str(ref)) == ref


@pytest.mark.parametrize(
    "text",
    ["", "-net", "net:", "net:a:b", "net@xyz", "a b:1", "net\n", "http://localhost", "http://h:x/net:1"],
)
def test_malformed_refs(text):
    with pytest.raises(FormatError):
        parse_ref(text)


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(FormatError, match="password") as refusal:
        parse_ref("http://me:hunter2@localhost/net:1")
    assert "hunter2" not in str(refusal.value)


def test_a_bare_model_name_suggests_a_version():
    with pytest.raises(NotFoundError, match="'gravnet:latest'"):
        weightsvc.open("gravnet")


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "weights.h5").touch()
    with pytest.raises(NotFoundError, match=r"Did you mean .*weights\.h5"):
        weightsvc.open(tmp_path / "wieghts.h5")


def test_a_path_that_exists_wins_over_a_ref(tmp_path, monkeypatch):
    weightsvc.save({"w": [1.0]}, "net:prod")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net:prod").touch()
    with pytest.raises(FormatError, match="is empty"):
        weightsvc.open("net:prod")
