import httpx
import pytest
from fastapi import FastAPI
from server.test_safety import build, client, run
from serving import SERVERS, serving
from starlette.applications import Starlette

from anabranch.server import create_app


def mounted(kind, engine="ours"):
    outer = kind()
    outer.mount("/agent", create_app({"g": build(engine)}))
    return outer


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize(("kind", "engine"), [(FastAPI, "ours"), (Starlette, "bridged")])
def test_a_mounted_app_serves(server, kind, engine):
    with (
        serving(mounted(kind, engine), server) as url,
        httpx.Client(base_url=f"{url}/agent", trust_env=False) as http,
    ):
        assert "hi sk-123" in run(http, "hi").text
        assert http.get("/threads/t/state").json()["values"]["text"] == "hi sk-123"


async def test_a_mounted_app_keeps_its_guards():
    async with client(mounted(FastAPI), peer="192.0.2.1") as http:
        assert (await http.get("/agent/info")).status_code == 403
