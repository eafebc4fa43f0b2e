"""Sets a repository up, checks how it is set up, and fills a production image's caches."""
