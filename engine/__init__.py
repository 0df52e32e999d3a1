"""A worker: scheduler, KV cache, transfer, models and sampling. Only `protocol` imports without torch."""
