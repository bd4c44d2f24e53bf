from django.db.models import Sum
from kvlog_tasks.api import tasks

from shop.models import Invoice


@tasks.task
def average_invoice():
    total = Invoice.objects.aggregate(Sum("cents", default=0))["cents__sum"]
    return total / Invoice.objects.count()
