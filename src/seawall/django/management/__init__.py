"""Django finds `manage.py seawall` here."""
