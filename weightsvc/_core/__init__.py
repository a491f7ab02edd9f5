"""Names, boxes, manifests and the Checkpoint interface. Nothing here does I/O."""
