"""The registry behind a server: HTTP, retries and the download cache."""
