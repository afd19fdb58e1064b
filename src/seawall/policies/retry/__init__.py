"""The retry. `policy` runs the attempts, and `state` decides after each whether another follows."""
