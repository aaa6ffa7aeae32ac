"""The features that every worker runs. This is the only place where the worker names them."""

from __future__ import annotations

from soloq.features.groups.service import GroupService
from soloq.features.limits.service import LimitService
from soloq.features.schedules.service import ScheduleService
from soloq.features.streams.service import StreamService as StreamService
from soloq.features.workflows.service import WorkflowService
from soloq.worker.maintenance.format_watch import FormatWatch
from soloq.worker.service import ServiceFactory

BUILTIN_SERVICES: tuple[ServiceFactory, ...] = (
    ScheduleService,
    GroupService,
    LimitService,
    WorkflowService,
    FormatWatch,
)
"""The gates of an earlier service go outside those of a later one."""
