"""The app's configuration, which connects seawall to Django's signals and settings.

Django runs `ready` at start-up. It registers the system checks, makes `migrate` create seawall's
tables, and loads the policy files that `SEAWALL["CONFIG"]` names.
"""

from django.apps import AppConfig
from django.core import checks
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate

from seawall.config import configure
from seawall.django import conf, database, tables, under_test
from seawall.django.checks import check_settings, check_workflows


class SeawallConfig(AppConfig):  # type: ignore[misc]
    """The Django app. It opens no connection, because `collectstatic` must work without one."""

    name = "seawall.django"
    label = "seawall"
    verbose_name = "seawall"

    def ready(self) -> None:
        checks.register(check_settings, "seawall")
        checks.register(check_workflows, "seawall", checks.Tags.database, deploy=True)
        post_migrate.connect(tables.on_post_migrate, sender=self)
        connection_created.connect(under_test.on_connection_created)
        if (sources := conf.option("CONFIG")) is not None:
            configure(
                *conf.as_list(sources),
                profiles=conf.option("PROFILES"),
                names=conf.imported(conf.option("NAMES")),
                store=database.store_if_usable(),
                watch=conf.option("WATCH"),
            )
