from django.db import models


class Run(models.Model):
    """An enqueued task, and its result. Delete old rows as you see fit."""

    id = models.CharField(primary_key=True, max_length=32)
    path = models.TextField()
    backend = models.TextField()
    queue_name = models.TextField()
    run_after = models.DateTimeField(null=True)
    args = models.JSONField()
    kwargs = models.JSONField()
    status = models.TextField(default="READY")
    enqueued_at = models.DateTimeField(auto_now_add=True)
    started_at = models.DateTimeField(null=True)
    last_attempted_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    worker_ids = models.JSONField(default=list)
    errors = models.JSONField(default=list)
    return_value = models.JSONField(null=True)
