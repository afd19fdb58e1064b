"""Policies for outgoing HTTP requests, made with httpx, httpx2, requests or aiohttp."""

from seawall.clients.errors import BadStatus
from seawall.clients.protection import protect

__all__ = ["BadStatus", "protect"]
