"""The pages on JAX, PyTensor and PyTorch run as tests only where those libraries are installed."""

import importlib.util

collect_ignore = [
    f"{host}.rst" for host in ("jax", "pytensor", "torch") if not importlib.util.find_spec(host)
]
