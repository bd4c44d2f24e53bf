"""Django's tasks API. Before Django 6.0 it is in the package django-tasks."""

import importlib

import django

PACKAGE = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
tasks, base, backends, signals, exceptions = (
    importlib.import_module(PACKAGE + module)
    for module in ("", ".base", ".backends.base", ".signals", ".exceptions")
)
