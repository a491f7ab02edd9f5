"""What happens to a registry from outside: bits flip, the catalog is lost, and time passes.

Only this file knows where a registry keeps what, and it knows no more than docs/storage.md says.
"""

import time
from dataclasses import dataclass
from pathlib import Path

# The files in which each kind of flip may fall.
PLACES = {
    "pack data": "packs/*",
    "pack index": "packs/*",
    "manifest": "manifests/*",
    "journal": "journal/*",
    "catalog": "catalog.sqlite",
}


class Clock:
    """Sets this process's time ahead by `hours`."""

    hours = 0

    def install(self):
        true_time_ns = time.time_ns
        time.time_ns = lambda: true_time_ns() + self.hours * 3600 * 10**9
        time.time = lambda: time.time_ns() / 10**9


clock = Clock()


@dataclass
class Flip:
    """One flipped bit. `file` is relative to the registry, so that it can be flipped back in a copy."""

    place: str
    file: Path
    offset: int
    mask: int
    # Whether the catalog has been lost since, with all that it knew of the damaged file.
    has_lost_catalog: bool = False

    def __str__(self):
        return f"{self.place}, mask {self.mask} at byte {self.offset} of {self.file}"

    def toggle(self, registry):
        """Flip the bit, or flip it back. A file that gc has deleted stays deleted."""
        path = registry / self.file
        if not path.exists():
            return
        with path.open("r+b") as file:
            file.seek(self.offset)
            byte = file.read(1)[0]
            file.seek(self.offset)
            file.write(bytes([byte ^ self.mask]))


def flip_a_bit(registry, place, random):
    """Flip a bit in one of `PLACES`, and return the Flip. Return None if there is no such file."""
    files = sorted(path for path in registry.glob(PLACES[place]) if path.suffix != ".partial")
    if not files:
        return None
    path = random.choice(files)
    data = path.read_bytes()
    offsets = range(len(data))
    if place == "pack data":
        offsets = offsets[: -_index_size(data)]
    elif place == "pack index":
        offsets = offsets[-_index_size(data) :]
    offset = random.choice(offsets)
    # Most of a small catalog is empty space.
    while place == "catalog" and not any(data[offset : offset + 4]):
        offset = random.choice(offsets)
    flip = Flip(place, path.relative_to(registry), offset, 1 << random.randrange(8))
    flip.toggle(registry)
    return flip


def _index_size(pack):
    """Return the size of a pack's index with its footer."""
    rows = int.from_bytes(pack[-24:-16], "little")
    return 24 + rows * (88 if pack.endswith(b"WSVCPTCH") else 48)


def lose_catalog(registry):
    for path in registry.glob("catalog.sqlite*"):
        path.unlink()
