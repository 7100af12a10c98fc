"""Hosts, origins and the key."""

from contextlib import closing

import pytest

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from boolang.server.access import Access  # noqa: E402
from boolang.server.refusals import Refusal  # noqa: E402

from .serving import letters_vm, serving  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def site():
    with serving(letters_vm()) as site:
        yield site


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("LOCALHOST", 200),
        ("[::1]:1", 200),
        ("other.example", 403),
        ("localhost.example:1", 403),
        ("127.0.0.1.example", 403),
        ("localhost:1@other.example", 403),
        ("[", 403),
    ],
)
def test_host_header(site, host, status):
    assert site.call("/v1/models", Host=host)[0] == status


def test_no_cross_origin_calls(site):
    for origin in ("http://other.example", "http://127.0.0.1:1", "null"):
        with closing(site.send(COMPLETIONS, SHORT, Origin=origin)) as connection:
            response = connection.getresponse()
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert site.call(COMPLETIONS, SHORT, Origin=site.url)[0] == 200
    proxied = {"Origin": "https://proxy.example", "Sec_Fetch_Site": "same-origin"}
    assert site.call(COMPLETIONS, SHORT, **proxied)[0] == 200


def test_api_key():
    with serving(letters_vm(), api_key="sesame") as site:
        with site.client("sesame") as client:
            assert client.completions.create(model="toy", **SHORT).choices[0].text
        with site.client("other") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert site.call(COMPLETIONS, SHORT, Authorization="Bearer é")[0] == 401
        assert site.call("/playground/run", {"source": "a"})[0] == 401
        assert site.call("/playground/setup")[0] == 401
        assert site.call("/metrics")[0] == 401
        assert site.call("/health") == (200, {"status": "ok", "requests": 0})


def test_a_refusal_names_its_remedy(site):
    _, body = site.call("/v1/models", Host="host.docker.internal:8000")
    assert "--allow-host host.docker.internal " in body["error"]["message"]
    _, body = site.call("/v1/models", Origin="http://localhost:3000")
    assert "--allow-origin http://localhost:3000 " in body["error"]["message"]


def test_allowed_hosts_and_origins_as_they_are_typed():
    hosts, origins = ["http://Host.Docker.Internal:8000/v1"], ["HTTPS://chat.example:443/"]
    page = {"Origin": "https://chat.example"}
    with serving(letters_vm(), api_key="k", hosts=hosts, origins=origins) as site:
        assert site.call("/health", Host="host.docker.internal:8000")[0] == 200
        assert site.call("/health", Host="docker.internal")[0] == 403
        assert site.call("/health", Origin="http://chat.example")[0] == 403
        asks = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,x-stainless-os",
        }
        with closing(site.send("/health")) as connection:
            connection.getresponse().read()
            connection.request("OPTIONS", COMPLETIONS, headers=page | asks)
            preflight = connection.getresponse()
        assert preflight.status == 200
        assert "authorization" in preflight.headers["Access-Control-Allow-Headers"]
        for key, status in (("k", 200), ("other", 401)):
            sent = site.send(COMPLETIONS, SHORT, Authorization=f"Bearer {key}", **page)
            with closing(sent):
                response = sent.getresponse()
            assert response.status == status
            assert response.headers["Access-Control-Allow-Origin"] == page["Origin"]


def test_on_an_open_address_names_are_checked_once_some_are_given():
    Access("key").check_host({"host": "any.example"}, loopback_only=False)
    access = Access(hosts=("mine.example",))
    for host in ("mine.example", "192.0.2.1:8000", "localhost"):
        access.check_host({"host": host}, loopback_only=False)
    with pytest.raises(Refusal, match="--allow-host any.example"):
        access.check_host({"host": "any.example"}, loopback_only=False)
