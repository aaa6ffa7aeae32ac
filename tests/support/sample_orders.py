"""Workflows that move money, for the tests of what an operator does about a run that went wrong."""

from soloq import TaskFailedError, flow
from tests.support.sample_workflow import Publishing


class Orders:
    """`ledger` has each step that had its effect. Those named in `broken` fail."""

    def __init__(self, app):
        self.ledger, self.broken, self.skips_charge = [], set(), False
        self.drain = Publishing(app).drain

        def step(name):
            def effect() -> str:
                assert name not in self.broken, f"cannot {name}"
                self.ledger.append(name)
                return f"{name} done"

            return app.task(name=name, max_retry=0)(effect)

        charge, self.ship, refund = map(step, ("charge", "ship", "refund"))

        async def undoing() -> None:
            await charge.run().with_undo(refund.run())
            await self.ship.run()

        async def cleaning() -> None:
            await charge.run()
            try:
                await self.ship.run()
            except TaskFailedError:
                await refund.run()
                raise

        async def waiting() -> None:
            if not self.skips_charge:
                await charge.run().with_undo(refund.run())
            await flow.signal("packed")
            await self.ship.run()

        async def shipping_first() -> None:
            await undoing()
            await flow.signal("delivered")

        async def parent() -> None:
            await self._workflows["waiting"].run()

        bodies = undoing, cleaning, waiting, shipping_first, parent
        self._workflows = {
            body.__name__: app.workflow(name=body.__name__, retention=600)(body) for body in bodies
        }

    def start(self, workflow, id="order"):
        run = self._workflows[workflow].using(task_id=id).enqueue()
        self.drain()
        return run

    def hold(self):
        """Starts a run, and wakes it under changed code."""
        run = self.start("waiting")
        self.skips_charge = True
        run.signal("packed")
        self.drain()
