"""Tensor operations behind one interface, `interface.Backend`: `reference`, `cpu` and `gpu`."""
