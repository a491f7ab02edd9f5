"""What is the same for every registry, whether it is a directory (`_store`) or behind a server (`client`).

Start reading at `backend`, the interface that both kinds implement. A version is a `manifest`, which names
the chunks (`chunking`) of its variables by their digests. `push` and `draft` write versions through that
interface, and `reading` plans how to read one.
"""
