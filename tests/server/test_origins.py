"""What a web page can get from a server. Every request goes to the test's own server, whatever its headers name."""

import asyncio
import socket

import httpx
import pytest

from swiftlite import InvalidRequestError
from swiftlite.cli.deploy import DeployFlags
from swiftlite.cli.parsing import parse
from swiftlite.server.app import create_app
from swiftlite.server.origins import HostPolicy
from tests.support.servers import COMPLETIONS, refusal, served

BODY = {"prompt": "Hello", "max_tokens": 1}
HOST, ORIGIN = (403, "host_not_allowed"), (403, "origin_not_allowed")
SITE, DEST = "Sec-Fetch-Site", "Sec-Fetch-Dest"


def outcome(server, headers):
    response = server.post(COMPLETIONS, BODY, headers=headers)
    return 200 if response.is_success else refusal(response)


@pytest.mark.parametrize("host", ["localhost:9000", "LOCALHOST", "127.0.0.1:9000", "[::1]:9000", socket.gethostname()])
def test_tunnel_to_any_local_port_works(server, host):
    assert outcome(server, {"Host": host}) == outcome(server, {"Host": host, "Origin": f"http://{host}"}) == 200


@pytest.mark.parametrize(
    "host", ["other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "other.example@localhost", ""]
)
def test_another_name_gets_nothing_from_any_route(server, host):
    headers = {"Host": host, SITE: "same-origin"}
    assert outcome(server, headers | {"Origin": f"http://{host}"}) == HOST
    assert refusal(server.post("/engine/model", {}, headers=headers)) == HOST
    assert {refusal(server.get(path, headers=headers)) for path in ("/v1/models", "/health", "/metrics")} == {HOST}


@pytest.mark.parametrize("origin", ["https://other.example", "null", "", "http://localhost:3000", "http://localhost"])
def test_page_of_another_origin_gets_nothing_done(server, origin):
    before = server.metric("prompt_tokens_total")
    assert outcome(server, {"Host": "localhost:8000", "Origin": origin, "Content-Type": "text/plain"}) == ORIGIN
    assert server.metric("prompt_tokens_total") == before


def test_browser_may_open_a_route_in_a_tab_and_not_load_it_into_a_page(server):
    for site in ("none", "cross-site"):
        assert server.get("/metrics", headers={SITE: site, DEST: "document"}).status_code == 200
    for site, dest in [("cross-site", "script"), ("same-site", "iframe")]:
        assert refusal(server.get("/metrics", headers={SITE: site, DEST: dest})) == ORIGIN
    assert outcome(server, {SITE: "cross-site", DEST: "document"}) == ORIGIN
    assert outcome(server, {"Host": "localhost", "Origin": "https://localhost", SITE: "cross-site"}) == ORIGIN


def test_flag_that_the_error_names_allows_the_proxy(server, engine):
    page = {"Origin": "https://llm.example:8443"}
    for headers in (page, page | {"Host": "llm.example:8443"}):  # a proxy may pass `Host` on, or set its own
        message = server.post(COMPLETIONS, BODY, headers=headers).json()["error"]["message"]
        assert message.endswith("--allowed_hosts llm.example:8443")
    flags = parse(DeployFlags, "deploy", ["--model", "any", "--host", "Box.example", *message.split()[-2:]])
    with served(engine, hosts=flags.settings().hosts) as proxied:
        for headers in (page, page | {"Host": "llm.example"}, {"Host": "box.example:8000"}):
            assert outcome(proxied, headers) == 200
        for origin in ("https://llm.example", "http://box.example"):
            assert outcome(proxied, {"Origin": origin}) == ORIGIN
    assert outcome(server, page | {SITE: "same-origin"}) == 200  # the browser vouches for the proxy's own page


@pytest.mark.parametrize("entry", ["*", "*.example", "https://llm.example", "llm.example/v1", "a,b", ""])
def test_bad_name_is_refused(entry):
    with pytest.raises(InvalidRequestError, match="--allowed_hosts must be HOST or HOST:PORT"):
        HostPolicy(allowed=(entry,))


def test_key_is_enough_under_any_name(engine):
    proxy = {"Host": "llm.example", "Origin": "https://other.example"}
    with served(engine, api_key="key") as server:
        assert outcome(server, proxy) == (401, "invalid_api_key")
        assert outcome(server, proxy | {"Authorization": "Bearer key"}) == 200
        assert server.get("/health", headers=proxy).status_code == 200
    with served(engine, api_key="key", hosts=HostPolicy(allowed=("mine.example",))) as server:
        assert refusal(server.get("/metrics", headers=proxy)) == HOST
    with served(engine, admin_key="key") as server:
        assert outcome(server, proxy | {"Authorization": "Bearer key"}) == 200
        assert outcome(server, proxy | {"Authorization": "Bearer wrong"}) == HOST


def test_programs_on_other_machines_may_use_any_name_and_pages_may_not(server):
    """No socket is used: the app is only told at which of its addresses the request has arrived."""

    async def status(address, headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(server.service))) as client:
            return (await client.get(f"http://{address}/v1/models", headers={"Host": "llm"} | headers)).status_code

    assert asyncio.run(status("192.0.2.1", {})) == 200
    assert asyncio.run(status("192.0.2.1", {"Origin": "http://llm"})) == 403
    for loopback in ("127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"):
        assert asyncio.run(status(loopback, {})) == 403
