"""Running an operator on arrays that hold values: checks, allocation, and the cache of compiled calls."""
