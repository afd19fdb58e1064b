"""The settings that every process of the shop shares."""

import os
from pathlib import Path

import seawall

POLICIES = Path(__file__).with_name("application.yml")
PARTNERS_URL = os.environ.get("SHOP_PARTNERS", "http://127.0.0.1:8001")
OPERATOR_TOKEN = os.environ.get("SHOP_TOKEN")
RETENTION = os.environ.get("SHOP_RETENTION", "30d")

store = seawall.connect(os.environ.get("SEAWALL_STORE", "sqlite:///shop.db"))
registry = seawall.configure(POLICIES, store=store, watch=True)
