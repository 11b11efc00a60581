"""The kernel generators. A schedule is a named tuple whose `emit` writes its loops."""
