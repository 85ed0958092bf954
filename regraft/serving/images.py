"""A request's images. The front turns each into a data URL, and fetches only from the hosts that the user lists."""

import asyncio
from collections.abc import Collection

import httpx

from regraft.data.messages import Message
from regraft.errors import first_line
from regraft.images.parts import as_a_data_url, map_images
from regraft.serving.replies import ApiError

MOST_IMAGES = 32
_SECONDS, _MOST_REDIRECTS = 20, 3


async def with_data_urls(messages: list[Message], hosts: Collection[str], most_bytes: int) -> list[Message]:
    """`most_bytes` is for all the fetched images together."""
    sources: list[str] = []
    map_images(messages, sources.append)
    if len(sources) > MOST_IMAGES:
        raise _refused(f"A request may have {MOST_IMAGES} images. Send fewer.")
    fetched = {}
    for url in dict.fromkeys(source for source in sources if not source.startswith("data:")):
        most_bytes -= len(content := await _fetch(url, hosts, most_bytes))
        fetched[url] = as_a_data_url(content)
    return list(map_images(messages, lambda one: {"type": "image_url", "image_url": {"url": fetched.get(one, one)}}))


async def _fetch(url: str, hosts: Collection[str], most_bytes: int) -> bytes:
    _require_listed(url, hosts)

    async def check(request: httpx.Request) -> None:
        _require_listed(str(request.url), hosts)  # also where a redirect leads

    # A compressed reply could expand beyond the limit in one piece.
    options = {"headers": {"Accept-Encoding": "identity"}, "event_hooks": {"request": [check]}}
    client = httpx.AsyncClient(follow_redirects=True, max_redirects=_MOST_REDIRECTS, timeout=None, **options)  # type: ignore[arg-type]
    try:
        async with asyncio.timeout(_SECONDS), client, client.stream("GET", url) as reply:
            if not reply.is_success:
                raise _refused(f"An image's host answered with status {reply.status_code}. Check its URL.")
            content = bytearray()
            async for part in reply.aiter_raw():
                content += part
                if len(content) > most_bytes:
                    raise ApiError(413, "The images are over the server's --max-body. Send smaller ones, or raise it.")
            return bytes(content)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        cause = f"it took over {_SECONDS} seconds" if isinstance(error, TimeoutError) else first_line(error)
        raise _refused(f"An image cannot be fetched: {cause}. Send it as a data URL.") from None


def _require_listed(url: str, hosts: Collection[str]) -> None:
    """A host without a port stands for its usual ones only."""
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https"):
        raise _refused("An image must be a data URL, as in data:image/png;base64,..., or a web address.")
    usual = f"{parsed.netloc.decode()}:{443 if parsed.scheme == 'https' else 80}"
    if not {parsed.netloc.decode(), usual} & {host.lower() for host in hosts}:
        raise _refused("This server fetches no images from that host. Send a data URL, or list it with --image-host.")


def _refused(message: str) -> ApiError:
    return ApiError(400, message, "invalid_image", "messages")
