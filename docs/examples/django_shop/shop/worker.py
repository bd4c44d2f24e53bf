from shop.models import Invoice


def bill(message):
    """A message may come again after a crash, and must not make a second invoice."""
    order = message.value
    Invoice.objects.get_or_create(order=order["id"], defaults={"cents": order["cents"]})
