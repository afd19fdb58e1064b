"""The dashboard: one HTML page, and the endpoint that it polls for data."""
