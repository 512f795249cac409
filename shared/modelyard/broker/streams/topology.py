"""The streams and consumers, and their creation. Every process may do this, any number of times."""

from typing import NamedTuple, get_args

from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, DiscardPolicy, RetentionPolicy, StorageType, StreamConfig
from nats.js.errors import APIError, NotFoundError

from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.state import StageName
from modelyard.errors import OperatorError

EVENTS = "MODELYARD"
WORK = "MODELYARD_WORK"
BATTLES = "MODELYARD_BATTLES"
LOGS = "MODELYARD_LOGS"
PROGRESS = "MODELYARD_PROGRESS"
LOG_LINES = 1000
_DAY = 86400
_NOT_CLUSTERED = 10074


def _once_each(name: str, subject: str, retention: RetentionPolicy = RetentionPolicy.LIMITS) -> StreamConfig:
    """One message per subject, and a second refused: the server itself keeps each to at most once."""
    return StreamConfig(
        name=name,
        subjects=[subject],
        retention=retention,
        max_msgs_per_subject=1,
        discard=DiscardPolicy.NEW,
        discard_new_per_subject=True,
    )


STREAMS = (
    _once_each(EVENTS, "modelyard.*.*"),
    _once_each(BATTLES, "modelyard_battles.*"),
    _once_each(WORK, "modelyard_work.*.*", RetentionPolicy.WORK_QUEUE),
    # One more than is shown, by which a reader knows that lines were cut.
    StreamConfig(
        name=LOGS, subjects=["modelyard_logs.*"], max_msgs_per_subject=LOG_LINES + 1, max_age=90 * _DAY, max_bytes=2**29
    ),
    StreamConfig(name=PROGRESS, subjects=["modelyard_progress.*"], max_msgs_per_subject=1, max_age=7 * _DAY),
)


class Consumer(NamedTuple):
    """A durable consumer that brings work to a stage."""

    stage: StageName
    durable: str
    stream: str
    subject: str


def _on(stage: StageName, event: type[ev.Event], durable: str | None = None) -> Consumer:
    return Consumer(stage, durable or stage, EVENTS, f"modelyard.{event.event_name}.*")


# One subject each, because NATS 2.9 silently drops a consumer's list of filters.
# `make docs` copies them to the Helm chart's consumers.yaml.
CONSUMERS = (
    _on("upload", ev.Submitted),
    _on("deploy", ev.Uploaded),
    _on("check", ev.Deployed),
    _on("profile", ev.Checked),
    _on("score", ev.Profiled),
    _on("promote", ev.Scored),
    _on("reap", ev.TeardownRequested),
    _on("reap", ev.Failed, "reap-failed"),
    *(Consumer(stage, f"{stage}-wake", WORK, f"modelyard_work.{stage}.*") for stage in get_args(StageName)),
)


async def declare_streams(js: JetStreamContext, replicas: int) -> None:
    for config in STREAMS:
        try:
            found = (await js.stream_info(str(config.name))).config
        except NotFoundError:
            found = (await js.add_stream(config, storage=StorageType.FILE, num_replicas=replicas)).config
        if config.name in (EVENTS, BATTLES) and not (found.max_msgs_per_subject == 1 and found.discard_new_per_subject):
            # Never set here on an existing stream: the server would delete events to comply.
            raise OperatorError(
                "broker_misconfigured",
                f"The stream {config.name} does not enforce one message per subject.",
                "Use NATS 2.9 or later, and an account in which only Modelyard makes a stream of that name.",
            )


def jetstream_error(error: Exception) -> OperatorError:
    """What it means that a server which answers would not make a stream, a bucket or a consumer."""
    if isinstance(error, APIError) and error.err_code == _NOT_CLUSTERED:
        hint = "Set MODELYARD_NATS_REPLICAS to 1, or use a cluster."
        return OperatorError("broker_misconfigured", "A single NATS server cannot keep several replicas", hint)
    cause = (error.description if isinstance(error, APIError) else None) or str(error) or type(error).__name__
    hint = "JetStream must be enabled (-js), and have a leader, 1 GiB of space and a server for each replica."
    return OperatorError("broker_unavailable", f"JetStream is not ready: {cause}", hint)


async def declare_consumer(js: JetStreamContext, consumer: Consumer, lease: float) -> ConsumerConfig:
    """Creates or updates it: subscribing to an existing durable would ignore a changed configuration."""
    info = await js.add_consumer(
        consumer.stream,
        ConsumerConfig(
            durable_name=consumer.durable,
            filter_subject=consumer.subject,
            ack_policy=AckPolicy.EXPLICIT,
            # No `backoff` list: it would silently replace this.
            ack_wait=lease,
            # A delivery is no attempt (claims count those), and delayed naks must not use up the window.
            max_deliver=-1,
            max_ack_pending=-1,
        ),
    )
    return info.config
