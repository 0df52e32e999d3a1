"""Tensor parallelism: one worker as several processes, its ranks. The first leads, and alone runs an engine."""
