import json

from django.db import IntegrityError, connection, transaction
from django.http import HttpResponse
from django.urls import path
from django.views.decorators.http import require_http_methods

import kvlog
from shop.models import Order


@require_http_methods(["PUT"])
def put_order(request, id):
    order = {"id": id, "cents": json.loads(request.body)["cents"]}
    try:
        with transaction.atomic():
            kvlog.Outbox(connection).stage("orders", order, key=id, codec=kvlog.JsonCodec())
            Order.objects.create(**order)
    except IntegrityError:  # a repeat or a negative sum, and its message is rolled back too
        return HttpResponse(status=409)
    return HttpResponse(status=201)


urlpatterns = [path("orders/<id>", put_order)]
