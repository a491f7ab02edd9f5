"""The layout of huggingface_hub's cache, which is read here without that library.

A repository's folder, such as `models--OWNER--NAME`, has a snapshot for each commit: `snapshots/COMMIT`. That
holds only the files that were fetched, each as a link into the repository's `blobs`. From release 2 on, a
large blob is itself a link into `blobs/XX` at the top of the cache, which all repositories share, and
`trees/COMMIT.json` may list every file of the commit.
"""

import json
import re
from pathlib import Path

_IN_SNAPSHOT = re.compile(
    r"(?P<repository>.*/[a-z]+s--[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(?:/(?P<inner>.+))?", re.DOTALL
)


def files_of_commit(directory: str) -> list[str] | None:
    """Return the paths that a folder in a snapshot has on the Hub, or None if the cache does not tell."""
    match = _IN_SNAPSHOT.fullmatch(directory)
    if match is None:
        return None
    try:
        tree = json.loads(Path(match["repository"], "trees", f"{match['commit']}.json").read_bytes())
        paths = list(tree["files"].keys())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        # huggingface_hub, too, ignores a list that it cannot read.
        return None
    prefix = f"{match['inner']}/" if match["inner"] else ""
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def holds_blobs_of(place: str, directory: str) -> bool:
    """Tell whether `directory` is in a snapshot whose files lie in `place`. Both are canonical paths."""
    match = _IN_SNAPSHOT.fullmatch(directory)
    if match is None:
        return False
    repository = Path(match["repository"])
    own, shared = repository / "blobs", repository.parent / "blobs"
    return Path(place) == own or Path(place).parent == shared
