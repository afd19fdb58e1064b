"""The dashboard: one page, and the one endpoint that feeds it."""
