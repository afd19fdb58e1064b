"""The hedge. `race` runs the attempts of one call, and `delay` learns when to start a hedge."""
