"""The code of `seawall demo`: its scenes (one demonstration each), and the services they call."""
