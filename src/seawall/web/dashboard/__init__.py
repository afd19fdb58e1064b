"""The dashboard: one HTML page for operators, and the endpoints that it polls for data.

The actuator serves them. `page` builds the page from the files in `assets/`, and `overview` returns
its main data.
"""
