from django.db import models


class Order(models.Model):
    id = models.TextField(primary_key=True)  # the client's, so that it can safely try again
    cents = models.PositiveIntegerField()


class Invoice(models.Model):
    order = models.TextField(primary_key=True)
    cents = models.IntegerField()
