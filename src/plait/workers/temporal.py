"""The calls that Plait makes to Temporal. Each failure is `Unavailable`, and names no key."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

from temporalio.api.failure.v1 import Failure
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, GetSystemInfoRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RetryConfig, RPCError, RPCStatusCode, TLSConfig

from plait.decoding import decode
from plait.errors import InvalidArgument, Unavailable
from plait.runtime.opening import NewerVersion
from plait.sessions.blobs import digest
from plait.storage.base import SessionKey
from plait.workers.config import NoWorker, TemporalConfig
from plait.workers.workflow import UNKNOWN_APP, WAKE, WORKFLOW, SessionRef

_CALL_SECONDS = 10
_RETRY = RetryConfig(max_elapsed_time_millis=2000)
# Fewer may be a deploy that is under way, or a restart of the database.
_FAILED_ATTEMPTS = 3
# During a deploy, older workers may get a newer session many times in a row. So many attempts follow quickly.
OLDER_WORKER_ATTEMPTS = 100


class TemporalClient:
    """Connects on first use. A silent worker is given up after `lease_seconds`."""

    def __init__(self, config: TemporalConfig, lease_seconds: float) -> None:
        self.config = config
        self._tls = _tls(config)
        self._heartbeat_seconds = max(lease_seconds, 1.0)
        self._client: Client | None = None

    async def connect(self) -> Client:
        """A client whose server has just answered."""
        async with self._calling() as client:
            await client.workflow_service.get_system_info(GetSystemInfoRequest(), retry=True)
        return client

    async def wake(self, key: SessionKey) -> None:
        """Have a worker look at the session's inbox, after any activity that is under way."""
        async with self._calling() as client:
            await client.start_workflow(
                WORKFLOW,
                SessionRef(*key, self._heartbeat_seconds),
                id=self.workflow_id(key),
                task_queue=self.config.task_queue,
                task_timeout=timedelta(seconds=min(self._heartbeat_seconds, 10)),
                start_signal=WAKE,
            )

    async def wake_if_idle(self, key: SessionKey, *, check_workers: bool = False) -> bool:
        """`wake`, unless an activity is pending, so that repeats don't grow the history. Says if it woke.

        With `check_workers`, raises `NoWorker` if that activity keeps failing.
        """
        async with self._calling() as client:
            try:
                found = await client.get_workflow_handle(self.workflow_id(key)).describe()
            except RPCError as error:
                if error.status is not RPCStatusCode.NOT_FOUND:
                    raise
                found = None
        if found and found.status is WorkflowExecutionStatus.RUNNING:
            pending = found.raw_description
            for activity in pending.pending_activities:
                is_older = activity.last_failure.application_failure_info.type == NewerVersion.__name__
                if check_workers and activity.attempt > (
                    OLDER_WORKER_ATTEMPTS if is_older else _FAILED_ATTEMPTS
                ):
                    _raise_no_worker(activity.last_failure, key)
            if pending.pending_activities or pending.HasField("pending_workflow_task"):
                return False
        await self.wake(key)
        return True

    def workflow_id(self, key: SessionKey) -> str:
        return f"plait-{digest(json.dumps([self.config.task_queue, *key]))}"

    @asynccontextmanager
    async def _calling(self) -> AsyncIterator[Client]:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                self._client = self._client or await self._open()
                yield self._client
        # The SDK reports a failure to connect as a RuntimeError, and unusable PEM data as either.
        except (RPCError, RuntimeError, ValueError, TimeoutError) as error:
            raise self._explain(error) from None

    async def _open(self) -> Client:
        config = self.config
        client = await Client.connect(
            config.address,
            namespace=config.namespace,
            api_key=config.api_key,
            tls=self._tls,
            retry_config=_RETRY,
        )
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=config.namespace))
        return client

    def _explain(self, error: Exception) -> Unavailable:
        config = self.config
        detail = " ".join(str(error).split()) or f"no reply for {_CALL_SECONDS} s"
        if config.api_key:
            detail = detail.replace(config.api_key, "***")
        status = getattr(error, "status", None)
        # A refusal of the connection's first call comes only as text.
        if re.search(r"code: (Unauthenticated|PermissionDenied)\b", detail):
            status = RPCStatusCode.UNAUTHENTICATED
        match status:
            case RPCStatusCode.NOT_FOUND:
                problem, advice = f"has no namespace {config.namespace!r}", "Create it, or name another."
            case RPCStatusCode.UNAUTHENTICATED | RPCStatusCode.PERMISSION_DENIED:
                problem, advice = "refused access", "Check the API key or certificate, and the namespace."
            case _:
                problem, advice = "can't be reached", "Check that it is up, its address and the TLS settings."
        return Unavailable(f"Temporal at {config.address} {problem} ({detail[:300]}). {advice}")


def _raise_no_worker(failure: Failure, key: SessionKey) -> None:
    kind = failure.application_failure_info.type
    if kind == UNKNOWN_APP:
        raise NoWorker(f"{failure.message} The run is kept until such a worker starts.")
    if kind:
        raise NoWorker(
            f"The workers keep failing to begin a run of session {key.session_id!r}, with {kind}. "
            "Their log has the cause. The run is kept, and will be tried again."
        )


def _tls(config: TemporalConfig) -> TLSConfig | bool:
    if not (config.tls_ca or config.tls_cert or config.tls_server_name):
        return config.tls or config.api_key is not None
    return TLSConfig(
        server_root_ca_cert=_pem(config.tls_ca),
        client_cert=_pem(config.tls_cert),
        client_private_key=_pem(config.tls_key),
        domain=config.tls_server_name,
    )


def _pem(path: str | Path | None) -> bytes | None:
    if path is None:
        return None
    try:
        text = decode(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InvalidArgument(f"The TLS file {str(path)!r} can't be read: {error.strerror}.") from None
    except InvalidArgument:
        text = ""
    if "-----BEGIN " not in text:
        raise InvalidArgument(f"The TLS file {str(path)!r} is not in PEM format.")
    return "".join(f"{line.strip()}\n" for line in text.splitlines()).encode()
