"""Frozen, validated settings, and the facts of a checkpoint that every process needs."""
