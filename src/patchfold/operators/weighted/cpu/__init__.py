"""The weighted windows on the CPU."""
