"""Nothing uses this any more. It stays only until its last callers have dropped their calls."""


def about_to_wait() -> None:
    pass
