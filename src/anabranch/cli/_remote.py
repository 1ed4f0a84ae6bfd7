"""Reaches the served graph that a URL names."""

import os
import re
from argparse import ArgumentParser, Namespace
from urllib.parse import unquote

from anabranch.cli._errors import UsageError
lazy from anabranch.client import RemoteGraph, connect

URL_HELP = "a server's address and a graph's name, as in http://127.0.0.1:8000/agent"


def add_header_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--header",
        action="append",
        default=[],
        metavar="'NAME: VALUE'",
        help="for a URL: send this too, beside the key in ANABRANCH_API_KEY",
    )


def refuse_headers(args: Namespace) -> None:
    if args.header:
        raise UsageError("--header is for a graph at a URL.")


def is_url(target: str | None) -> bool:
    return (target or "").lower().startswith(("http://", "https://"))


def remote_graph(args: Namespace) -> RemoteGraph:
    if not (named := re.fullmatch(r"(?i)(https?://[^?#]+)/([^/?#]+)/?", args.target)):
        raise UsageError(f"A URL is {URL_HELP}.")
    pairs = [header.partition(":") for header in args.header]
    if not all(colon for _, colon, _ in pairs):
        raise UsageError("--header takes a name and a value, as in 'Authorization: Bearer TOKEN'.")
    headers = {name.strip(): value.strip() for name, _, value in pairs}
    key = os.environ.get("ANABRANCH_API_KEY") or None
    try:
        return connect(named[1], unquote(named[2]), api_key=key, headers=headers)
    except ValueError as error:
        raise UsageError(str(error)) from None


def without_password(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url)
