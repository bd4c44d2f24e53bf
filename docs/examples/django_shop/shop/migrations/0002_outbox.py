from django.db import migrations

import kvlog


def create_outbox(apps, schema_editor):
    kvlog.Outbox(schema_editor.connection).create_table()


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_initial"),)
    operations = (migrations.RunPython(create_outbox, migrations.RunPython.noop),)
