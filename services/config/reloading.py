"""Reloads a running service's keys when their files change."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from shoal.services.config.authentication import Access, Authenticator
from shoal.services.config.settings import Settings
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.file_watcher import FileWatcher

_RELOADED = ("tenants", "admin_key_sha256")
logger = logging.getLogger(__name__)

PlanAccess = Callable[[Settings], Access]


class SettingsSource:
    """Reads the settings and watches their files.

    `settings` are those that the service starts with.
    """

    def __init__(self, read: Callable[[], Settings], paths: Sequence[Path]) -> None:
        self._files = FileWatcher(paths)
        self._read = read
        self.settings = read()

    async def keep_current(self, authenticator: Authenticator, plan_access: PlanAccess) -> None:
        """Runs for ever, and gives the authenticator the new keys after each valid change."""
        await self._files.on_change(partial(self._reload, authenticator, plan_access))

    def _reload(self, authenticator: Authenticator, plan_access: PlanAccess) -> None:
        try:
            fresh = self._read()
            self._check(fresh, authenticator.access)
            keys = {name: getattr(fresh, name) for name in _RELOADED}
            access = plan_access(self.settings.model_copy(update=keys))
            if authenticator.access.admin_keys and not access.admin_keys:
                raise ShoalError("no admin key is listed, and only a restart removes the last")
            authenticator.access = access
        except ShoalError as error:
            logger.error("the keys stay as they were: %s", error)
            return
        others = [
            name
            for name, value in fresh
            if name not in _RELOADED and value != getattr(self.settings, name)
        ]
        note = f"; only a restart will change {', '.join(others)}" if others else ""
        logger.warning("the keys have been read again%s", note)

    def _check(self, fresh: Settings, now: Access) -> None:
        """Refuses what needs a restart.

        A file that is cut short must not open the service to all.
        """
        if now.needs_keys and not fresh.tenants:
            raise ShoalError("no tenant is listed, and only a restart opens the service to all")
        for name, tenant in fresh.tenants.items():
            if tenant.tier is not None and tenant.tier not in self.settings.tiers:
                raise ShoalError(f"tenants.{name}.tier: a new tier takes a restart")
