"""The paged KV cache. Only `pages` holds tensors; the rest is bookkeeping."""
