"""From one call's arguments to the problems to solve."""
