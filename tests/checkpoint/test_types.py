"""Other libraries' values, registered types, and classes that a deploy has changed."""

import enum
from dataclasses import make_dataclass
from fractions import Fraction
from ipaddress import ip_address, ip_network
from typing import Any

import numpy as np
import pydantic
import pydantic_core
import pytest
from checkpoint.format_samples import holder, thread
from langchain_core.messages import AIMessage

from anabranch import CheckpointError
from anabranch.checkpoint import InMemorySaver, register_type


async def saved(value, kind=Any):
    saver = InMemorySaver()
    await holder(saver, kind).ainvoke({"value": value}, thread())
    return saver


async def loaded(saver, kind=Any):
    """From a copy of the records, as another process would."""
    other = InMemorySaver()
    async with other.claim("t") as claim:
        for record in await saver.read("t", history=True):
            await claim.append(record)
    return (await holder(other, kind).aget_state(thread())).values["value"]


@pytest.mark.parametrize(
    "value",
    [
        np.float64(1.5),
        np.float32("inf"),
        np.int8(-3),
        np.True_,
        np.str_("é"),
        np.datetime64("2020-01-02"),
        np.array(7),
        np.arange(12.0).reshape(3, 4)[::2].T,
        np.zeros(2, dtype=[("x", ">i4"), ("name", "U3")]),
    ],
    ids=repr,
)
async def test_numpy_values_keep_their_type_and_shape(value):
    back = await loaded(await saved(value))
    assert (type(back), back.dtype, back.shape) == (type(value), value.dtype, value.shape)
    assert np.array_equal(back, value)


@pytest.mark.parametrize(
    "value",
    [
        pydantic.HttpUrl("https://example.org/a?b=%20"),
        pydantic.AnyUrl("s3://bucket/key"),
        pydantic.PostgresDsn("postgresql://one:1,two:2/db"),
        pydantic_core.Url("https://example.org/"),
        Fraction(1, 3),
        ip_address("192.0.2.1"),
        ip_network("2001:db8::/32"),
    ],
    ids=repr,
)
async def test_ordinary_values_come_back_as_themselves(value):
    back = await loaded(await saved(value))
    assert (type(back), back) == (type(value), value)


@pytest.mark.parametrize(
    ("value", "kind"), [(AIMessage("42").text, str), (pydantic.ByteSize(3), int)]
)
async def test_a_bare_subclass_comes_back_as_its_base(value, kind):
    back = await loaded(await saved({value: [value]}))
    assert back == {value: [value]}
    assert type(back[value][0]) is kind


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@pytest.mark.parametrize("value", [Login(password="hunter2"), pydantic.SecretBytes(b"hunter2")])
async def test_a_secret_is_refused(value):
    with pytest.raises(CheckpointError, match=r"is a secret.*context=") as raised:
        await saved(value)
    assert "hunter2" not in str(raised.value)


async def test_an_array_of_objects_is_refused():
    with pytest.raises(CheckpointError, match=r"numpy\.ndarray at \[0\] cannot be stored"):
        await saved([np.array([print])])


async def test_a_registered_type_is_stored_by_its_functions():
    class Token(pydantic.SecretStr):
        pass

    register_type(
        Token, lambda token: (token.get_secret_value()[::-1],), lambda kept: Token(kept[0][::-1])
    )
    saver = await saved([Token("hunter2")])
    assert "hunter2" not in repr(await saver.read("t"))
    assert await loaded(saver) == [Token("hunter2")]


def rename(fields):
    fields.pop("dropped")
    return {"new" if name == "old" else name: value for name, value in fields.items()}


UPGRADE = {"__anabranch_upgrade__": staticmethod(rename)}


def model(namespace, **defaults):
    annotations = dict.fromkeys(defaults, int)
    body = {"__annotations__": annotations, "__module__": __name__, **defaults, **namespace}
    return type("DeployedModel", (pydantic.BaseModel,), body)


def data_class(namespace, **defaults):
    fields = [(name, int, default) for name, default in defaults.items()]
    return make_dataclass("DeployedClass", fields, namespace=namespace)


@pytest.mark.parametrize("make", [model, data_class])
async def test_a_class_carries_its_old_fields_over(make):
    before, after = make({}, old=0, dropped=0), make(UPGRADE, new=0)
    saver = await saved(before(old=5), before)
    with pytest.raises(CheckpointError, match=r"no longer has the field .*__anabranch_upgrade__"):
        await loaded(saver, make({}, new=0))
    assert await loaded(saver, after) == after(new=5)


async def test_an_enum_carries_its_old_members_over():
    before, after = enum.Enum("Stage", "OLD"), enum.Enum("Stage", "NEW")
    after.__anabranch_upgrade__ = {"OLD": "NEW"}.get
    assert await loaded(await saved(before.OLD, before), after) is after.NEW
