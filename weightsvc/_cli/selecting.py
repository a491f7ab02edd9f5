"""What `push` and `pull` take of their source."""

from typing import TYPE_CHECKING

from weightsvc._base.names import abridge
from weightsvc._cli.output import complain, count_text

if TYPE_CHECKING:
    from weightsvc._checkpoint.checkpoint import Checkpoint


def selected(source: "Checkpoint", scope: str, recipe: str | None) -> "Checkpoint":
    if recipe is None:
        return source.scope(scope)
    from weightsvc._checkpoint.derived import left_out_of
    from weightsvc._recipes.recipe import Recipe

    result = Recipe.load(recipe).apply(source.scope(scope))
    if left := [variable.name for variable in left_out_of(result)]:
        complain("note", f"The recipe leaves out {count_text(len(left), 'variable')}: {abridge(left)}.")
    return result
