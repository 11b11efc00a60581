"""The kernels that add the gradient of each selection to the element that it came from."""
