"""The inspector's method for groups."""

from soloq.features.groups import inspection
from soloq.features.groups.values import GroupInfo
from soloq.inspector.operation import operation
from soloq.inspector.scoped import Scoped
from soloq.model import validation
from soloq.store.connection.operation import Operation


class GroupMethods(Scoped):
    @operation
    def groups(self, queue: str, *, limit: int | None = None) -> Operation[list[GroupInfo]]:
        """List the groups in which tasks wait to be aggregated, sorted by name.

        Args:
            queue: The queue's name.
            limit: Read only this many groups, which need not be the first by name. By default, all.
        """
        if limit is not None:
            validation.count("limit", limit, least=1)
        return (yield from inspection.groups(self.store, (yield from self._known(queue)), limit=limit))
