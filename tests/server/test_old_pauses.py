import httpx
from serving import serving, sse_frames
from support import chain

from anabranch import interrupt
from anabranch.server import create_app


def test_a_fork_can_answer_the_first_of_two_pauses_in_a_step():
    graph = chain(ask=lambda state: {"log": [interrupt("First?"), interrupt("Second?")]}).compile()
    with serving(create_app({"g": graph})) as url, httpx.Client(base_url=url) as http:

        def run(**body):
            return http.post("/threads/t/runs/stream", json={"assistant_id": "g", **body})

        def last_values(response):
            return [data for event, data, _ in sse_frames(response) if event == "values"][-1]

        (first,) = last_values(run(input={"n": 1}))["__interrupt__"]
        paused = http.get("/threads/t/state").json()["checkpoint"]
        run(command={"resume": "a"})
        assert last_values(run(command={"resume": "b"}))["log"] == ["a", "b"]

        assert run(command={"resume": {"0" * 32: "c"}}, checkpoint=paused).status_code == 422
        assert run(command={"resume": {first["id"]: "c"}}, checkpoint=paused).status_code == 200
        assert last_values(run(command={"resume": "d"}))["log"] == ["c", "d"]
