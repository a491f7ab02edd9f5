"""safetensors: a JSON header, and then every tensor in C order."""
