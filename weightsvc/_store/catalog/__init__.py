"""The catalog: an index of the blobs in SQL, which also holds the tokens and the open uploads.

`schema` declares the tables, and `database` runs transactions on `sqlite` or `postgres`. The other modules
hold the queries. Each query takes a connection, and so runs in its caller's transaction.
"""
