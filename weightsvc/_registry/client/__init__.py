"""The client of a weightsvc server.

Start reading at `backend`, which turns each call into a request for `transport`. Three jobs take more than
one request: getting a version's manifest (`manifests`), `reading` its values, and `sending` chunks. The first
two keep what they download in the disk `cache`.
"""
