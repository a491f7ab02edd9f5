"""Where bytes lie: a directory, an archive, a bucket, a web server or the Hugging Face Hub.

Start with `files`, whose Folder and File are all that a format sees of a place. `local` and `archives`
implement them for this machine, and `remote` for anything behind a URL. `urls` picks the module for a URL's
scheme: `web`, `hub` or `object_stores`. The clients under those, `http` and `buckets`, also serve registries.
`hub_cache` knows how huggingface_hub lays out its cache, and `plain_http` where a token may go without TLS.
"""
