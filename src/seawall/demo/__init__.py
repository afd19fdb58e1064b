"""The services and scenes behind `seawall demo`."""
