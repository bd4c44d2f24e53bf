"""A shop on PostgreSQL. Its server, user and password come from libpq's PG* variables."""

import os

SECRET_KEY = os.environ.get("SECRET_KEY", "only for this example")
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "shop.views"
INSTALLED_APPS = ["shop", "kvlog_tasks"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ.get("PGDATABASE", "shop"),
        "CONN_MAX_AGE": 60,  # or the worker connects anew for each message
    }
}
TASKS = {"default": {"BACKEND": "kvlog_tasks.backend.KvlogBackend"}}
