"""The worker registry, placement, and the life of a request across workers."""
