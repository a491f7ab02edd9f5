"""The embedded registry: packs and manifests in blob storage, and a catalog of them."""
