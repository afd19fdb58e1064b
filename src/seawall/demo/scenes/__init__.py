"""One module for each scene, named as on the command line, with a `play(console)` function."""
