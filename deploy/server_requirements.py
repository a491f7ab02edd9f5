"""Prints what the server image installs: the dependencies and both engines' drivers, but no TensorFlow."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["postgres"], *extras["s3"]]:
    if not requirement.startswith("tensorflow"):
        print(requirement)
