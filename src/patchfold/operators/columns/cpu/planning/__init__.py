"""Choose a schedule and its tile sizes from shapes and strides. A planner is named after its kernel."""
