"""Makes the API reference show what users call, and leave out what only soloq's own modules use."""

from typing import Any

import griffe

# A class whose `__init__` is here is only ever made by soloq.
INTERNAL = {
    "App": ["call_scopes", "listed_queues"],
    "Backend": ["announce", "prepare"],
    "Enqueuer": ["__init__"],
    "IsolatedQueue": ["__init__"],
    "Schedule": ["family", "in_zone", "is_named", "offset", "timing"],
    "Scheduler": ["run_due"],
    "Step": ["identity", "names", "old_digests", "read", "returns_value", "shape", "source", "task", "undo"],
    "Task": ["key_names", "shape", "sorted_payload", "unique_key", "with_options"],
    "TaskFilter": ["conditions", "from_input", "looser"],
    "TaskFunction": ["__init__"],
    "TaskHandle": ["__init__"],
    "Unique": ["check_fits", "key_text"],
    "Worker": ["engine", "serve_on_new_loop", "spent"],
}


class PublicView(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name in INTERNAL.get(cls.name, ()):
            cls.del_member(name)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        # An inspector's method is written as an Operation[T], and calling it returns the T.
        if isinstance(func.returns, griffe.ExprSubscript) and str(func.returns.left) == "Operation":
            func.returns = func.returns.slice
