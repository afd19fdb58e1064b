"""The travel shop's part of a soak: a real service, with HTTP on both sides of it."""
