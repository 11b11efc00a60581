"""The weighted windows on a GPU."""
