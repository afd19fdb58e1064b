"""One module for each subcommand, named as on the command line, with a click `command`."""
