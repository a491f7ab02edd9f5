"""The routes, with one subject to a file. A route's docstring is its description in api/openapi.json."""
