"""The travel shop behind `seawall demo --dashboard`."""
