"""What the wrappers for autograd, JAX and PyTensor share. Those libraries are the *hosts*."""
