"""Libraries whose arrays may stand for values not yet computed: PyTorch, JAX and Dask."""
