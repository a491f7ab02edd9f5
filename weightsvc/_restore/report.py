"""What `restore` returns."""

from dataclasses import dataclass, field

from weightsvc._base.terminal import format_table

# A source can hold far more than the model asked for.
_UNUSED_SHOWN = 10
_RARE = ("reordered", "resized")


@dataclass(frozen=True)
class Report:
    """What a restore did, or in a dry run would do. It prints as a table."""

    restored: dict[str, str]
    """The model's name for each variable that was restored, mapped to the source's."""
    missing: list[str]
    """The model's variables that the source lacks, and its layers that have no variables yet."""
    mismatched: dict[str, str]
    """The model's variables whose shape or dtype differs from the source's, each with the difference."""
    skipped: list[str]
    """The model's variables that `scope` left alone."""
    unused: list[str]
    """The source's variables that nothing in the model asked for."""
    reordered: dict[str, str]
    """Those of the restored whose axes `layouts` reordered, each with its pattern."""
    resized: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """Those of the restored that `resize` changed, each with its elements that are (kept, new, dropped)."""
    _notes: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        rows = [
            ("status", "model", "source"),
            *(("restored", name, source + self._changes(name)) for name, source in self.restored.items()),
            *(("missing", name, "") for name in self.missing),
            *(("mismatched", name, difference) for name, difference in self.mismatched.items()),
            *(("skipped", name, "") for name in self.skipped),
            *(("unused", "", name) for name in self.unused[:_UNUSED_SHOWN]),
        ]
        if len(self.unused) > _UNUSED_SHOWN:
            rows.append(("unused", "", f"and {len(self.unused) - _UNUSED_SHOWN} more"))
        return "\n".join([format_table(rows), *self._notes, self._counts()])

    def __repr__(self) -> str:
        return f"<weightsvc.Report: {self._counts()}>"

    def _counts(self) -> str:
        counts = {status: len(names) for status, names in vars(self).items() if status != "_notes"}
        return ", ".join(f"{n} {status}" for status, n in counts.items() if n or status not in _RARE)

    def _changes(self, name: str) -> str:
        reordered = f"  ({self.reordered[name]})" if name in self.reordered else ""
        return reordered + (
            "  ({} kept, {} new, {} dropped)".format(*self.resized[name]) if name in self.resized else ""
        )
