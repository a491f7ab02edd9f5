"""Ways to damage a file."""

import contextlib
import io
import zipfile


def files_in(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@contextlib.contextmanager
def replaced(file, content):
    """Give a file other content until the block ends."""
    intact = file.read_bytes()
    file.write_bytes(content)
    try:
        yield
    finally:
        file.write_bytes(intact)


def mutate(data, chance):
    """Return the data with a bit flipped, or with a few bytes overwritten, removed or inserted."""
    data = bytearray(data)
    at = chance.randrange(len(data))
    match chance.randrange(4):
        case 0:
            data[at] ^= 1 << chance.randrange(8)
        case 1:
            data[at : at + 4] = chance.choice(
                [b"\xff" * 4, bytes(4), b"\xff\xff\xff\x7f", b"9999", b"[[[[", b"null"]
            )
        case 2:
            del data[at : at + chance.choice([1, 8, len(data)])]
        case 3:
            data[at:at] = chance.randbytes(chance.choice([1, 8]))
    return data


def zipped(members):
    """Return a zip archive of these members, which need not be what their names say."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()
