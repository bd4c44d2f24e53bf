"""kvlog as a backend of Django's tasks. Each queue is a log, and results are rows."""

import json
import os
import socket
import traceback
import uuid

from django.db import InterfaceError, OperationalError, connection, transaction
from django.utils import timezone
from django.utils.module_loading import import_string

import kvlog
from kvlog_tasks.api import backends, base, exceptions, signals, tasks
from kvlog_tasks.models import Run

Status = tasks.TaskResultStatus
COPIED = "id backend args kwargs enqueued_at started_at last_attempted_at finished_at worker_ids"


class KvlogBackend(backends.BaseTaskBackend):
    supports_defer = supports_get_result = supports_async_task = True

    def enqueue(self, task, args, kwargs):
        """A task that is enqueued in a transaction runs only if that commits."""
        self.validate_task(task)
        run = Run(id=uuid.uuid4().hex, path=task.module_path, backend=self.alias)
        run.queue_name, run.run_after = task.queue_name, task.run_after
        run.args, run.kwargs = as_json([args, kwargs])
        with transaction.atomic():
            run.save(force_insert=True)
            log = f"tasks.{task.queue_name}"
            kvlog.Outbox(connection).stage(log, run.id.encode(), deliver_at=task.run_after)
            result = result_of(run)
        signals.task_enqueued.send(KvlogBackend, task_result=result)
        return result

    def get_result(self, result_id):
        try:
            return result_of(Run.objects.get(id=result_id))
        except Run.DoesNotExist:
            raise exceptions.TaskResultDoesNotExist(result_id) from None


def work(message):
    """The function for `kvlog work`. If it raises, kvlog calls it again after a pause."""
    run = Run.objects.filter(id=message.content.decode(), finished_at=None).first()
    if run is None:  # it finished just before a crash, or was deleted
        return
    run.status, run.last_attempted_at = Status.RUNNING, timezone.now()
    run.started_at = run.started_at or run.last_attempted_at
    run.worker_ids.append(f"{socket.gethostname()}:{os.getpid()}")
    result = result_of(run)
    run.save()
    signals.task_started.send(KvlogBackend, task_result=result)
    context = [tasks.TaskContext(task_result=result)] if result.task.takes_context else []
    try:
        run.return_value = as_json(result.task.call(*context, *run.args, **run.kwargs))
    except (InterfaceError, OperationalError):  # the database's failure, and not the task's
        raise
    except Exception as error:
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        run.errors.append({"exception_class_path": path, "traceback": traceback.format_exc()})
        finish(run, Status.FAILED)  # in here, so that Django logs the traceback
    else:
        finish(run, Status.SUCCESSFUL)


def finish(run, status):
    run.status, run.finished_at = status, timezone.now()
    run.save()
    signals.task_finished.send(KvlogBackend, task_result=result_of(run))


def result_of(run):
    task = import_string(run.path)
    result = tasks.TaskResult(
        task=task.using(backend=run.backend, queue_name=run.queue_name, run_after=run.run_after),
        status=Status(run.status),
        errors=[base.TaskError(**error) for error in run.errors],
        **{name: getattr(run, name) for name in COPIED.split()},
    )
    object.__setattr__(result, "_return_value", run.return_value)  # as Django's own backends do
    return result


def as_json(value):
    return json.loads(json.dumps(value, allow_nan=False))
