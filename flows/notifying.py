"""`regraft deploy --notify`: automations that send what a person should know through a notification block."""

from itertools import count
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import BlockDocument
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger

from regraft.errors import InputError, suggest
from regraft.tasks.deployed import CRASHED, keep_automation

_NEWS = ("promoted", "rolled-back", "challenger", "held", "failed")
_PAGE = 200
# A reason reaches these as a value, so nothing in it is taken for a template.
_SUBJECT = "regraft {{ event.payload.name }}: {{ event.event[8:] }}"
_BODY = (
    _SUBJECT + "{% if event.payload.version is defined %} (version {{ event.payload.version }}){% endif %}. "
    "{{ event.payload.reason }}{% if event.payload.get('mlflow_url') %} {{ event.payload.mlflow_url }}{% endif %}"
)


def find_block(client: SyncPrefectClient, name: str) -> UUID:
    """`name` is TYPE/NAME, as `prefect block ls` shows it, or a name that only one notification block has."""
    blocks = {f"{one.block_type.slug}/{one.name}": one.id for one in _notification_blocks(client) if one.block_type}
    found = [slug for slug in blocks if name in (slug, slug.partition("/")[2])]
    if len(found) > 1:
        raise InputError(f"--notify: several blocks are called '{name}'. Name one of: {', '.join(found)}.")
    if not found:
        remedy = suggest(name, blocks) if blocks else "Create one in its UI, such as a Slack or a custom webhook."
        raise InputError(f"--notify: Prefect has no notification block '{name}'. {remedy}")
    return blocks[found[0]]


def _notification_blocks(client: SyncPrefectClient) -> list[BlockDocument]:
    blocks: list[BlockDocument] = []
    for offset in count(step=_PAGE):
        blocks += (page := client.read_block_documents(offset=offset, limit=_PAGE, include_secrets=False))
        if len(page) < _PAGE:
            break
    return [one for one in blocks if one.block_schema and "notify" in one.block_schema.capabilities]


def ensure_notifications(client: SyncPrefectClient, block: UUID, name: str, deployment_id: str, title: str) -> None:
    """A run that crashes sends no event of regraft's, and one that crashes as it starts is not submitted again."""
    news = EventTrigger(
        match={"prefect.resource.id": f"regraft.model.{name}"}, expect={f"regraft.{one}" for one in _NEWS}
    )
    tell = SendNotification(block_document_id=block, subject=_SUBJECT, body=_BODY)
    keep_automation(client, AutomationCore(name=f"regraft {name}: notify", trigger=news, actions=[tell]))
    crash = EventTrigger(
        match={"prefect.resource.id": "prefect.flow-run.*"},
        match_related={"prefect.resource.id": f"prefect.deployment.{deployment_id}"},
        expect={CRASHED},
    )
    subject = f"regraft {name}: crashed"
    tell = SendNotification(block_document_id=block, subject=subject, body=subject + ". {{ flow_run.state.message }}")
    keep_automation(client, AutomationCore(name=f"regraft {title}: notify of a crash", trigger=crash, actions=[tell]))
