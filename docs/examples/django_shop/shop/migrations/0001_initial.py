from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = ()

    operations = (
        migrations.CreateModel(
            name="Invoice",
            fields=[
                ("order", models.TextField(primary_key=True, serialize=False)),
                ("cents", models.IntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("cents", models.PositiveIntegerField()),
            ],
        ),
    )
