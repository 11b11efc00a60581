"""One file for each loop structure: its schedule, and the generator that reads it."""
