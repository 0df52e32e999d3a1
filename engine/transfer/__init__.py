"""KV blocks on their way between workers. A transfer is a cache fill, and may fail."""
