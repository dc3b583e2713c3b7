"""The public functions on torch tensors."""
