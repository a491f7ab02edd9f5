"""What the frozen store with a catalog of revision 3 holds. Neither this nor the store may ever change.

Its blobs are of format 2. At FOUND_DEAD, gc deleted net:1, moved the chunk that net:2 shares with it into a
new pack, and dropped a draft.
"""

from datetime import UTC, datetime

import numpy as np

FIRST = {name: np.full(500, number, np.float32) for number, name in enumerate("abcd")}
SECOND = {"a": FIRST["a"]}
FOUND_DEAD = datetime(2026, 1, 1, tzinfo=UTC)
