import os
from pathlib import Path

BASE_DIR = Path(__file__).parent.parent
SECRET_KEY = os.environ.get("SECRET_KEY", "only for trying the example")
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "bookshop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"

INSTALLED_APPS = ["seawall.django", "orders"]
MIDDLEWARE = ["seawall.django.Middleware"]

if "PGDATABASE" in os.environ:  # libpq reads the other PG* variables.
    _database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
else:
    _database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("BOOKSHOP_FILE", BASE_DIR / "bookshop.db"),
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
DATABASES = {"default": _database}

SEAWALL = {
    "CONFIG": BASE_DIR / "bookshop/policies.yml",
    "ACTUATOR": {"token": os.environ.get("BOOKSHOP_TOKEN")},
}
