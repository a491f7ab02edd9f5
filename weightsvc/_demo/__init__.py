"""`weightsvc demo`: the whole job in a few seconds."""
