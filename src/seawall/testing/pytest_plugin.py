"""The pytest fixtures that come with seawall."""
