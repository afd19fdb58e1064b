"""The parts of the `flights` scene."""
