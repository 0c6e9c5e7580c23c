"""The public kernels. Each validates its operands, then calls the backend's implementation."""
