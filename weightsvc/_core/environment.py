"""The environment variables that the library reads."""

REGISTRY_VARIABLE = "WEIGHTSVC_REGISTRY"
TOKEN_VARIABLE = "WEIGHTSVC_TOKEN"
